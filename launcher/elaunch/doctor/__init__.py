"""`elaunch doctor`, which checks whether this node can run a job and suggests fixes."""
