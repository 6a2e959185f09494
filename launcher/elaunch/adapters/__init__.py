"""Callbacks for frameworks that own the training loop.

from elaunch.adapters.transformers import ElaunchCallback
from elaunch.adapters.lightning import ElaunchCallback

Each adapter's `hooks.py` runs its framework's loop as a job (`training.py`). Where that is not
possible, `own_checkpoints.py` resumes from the framework's checkpoints, and `reporting.py` tells
the launcher what happens.
"""
