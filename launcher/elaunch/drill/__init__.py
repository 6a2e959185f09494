"""`elaunch drill`: the user's own job, run undisturbed and then once for each fault."""
