"""Training jobs that ship with elaunch. Any can be copied; the copy still imports `common`."""
