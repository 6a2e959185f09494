"""Training jobs that ship with elaunch. Each folder can be copied and run on its own."""
