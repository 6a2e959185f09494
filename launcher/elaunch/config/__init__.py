"""The typed settings, and their composition with Hydra."""
