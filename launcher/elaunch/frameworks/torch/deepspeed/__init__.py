"""The state of a DeepSpeed engine. Nothing here imports DeepSpeed."""
