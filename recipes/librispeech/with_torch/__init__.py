"""The model and its training in PyTorch."""
