"""The recipe in JAX."""
