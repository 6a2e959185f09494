"""Support for PyTorch. Start reading at `runtime.py`, or at `objects.py` for checkpoints."""
