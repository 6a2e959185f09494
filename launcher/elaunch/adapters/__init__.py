"""Callbacks for frameworks that own the training loop and its checkpoints.

from elaunch.adapters.transformers import ElaunchCallback
from elaunch.adapters.lightning import ElaunchCallback
"""
