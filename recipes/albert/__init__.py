"""ALBERT pre-training on plain text, in PyTorch. Start reading at train.py."""
