"""PyTorch. Start at `runtime.py`, or for checkpoints at `objects.py`."""
