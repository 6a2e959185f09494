"""The model and its training in JAX, with Flax and optax."""
