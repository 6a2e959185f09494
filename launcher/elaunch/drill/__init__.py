"""`elaunch drill`, which runs the user's job undisturbed and then once for each fault."""
