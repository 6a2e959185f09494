"""The recipe in PyTorch, under FSDP2, with optional pipeline and tensor parallelism."""
