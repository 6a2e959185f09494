"""The state of an `Accelerator` and its loaders. Only a script that imports it loads this."""
