"""Prometheus metrics, the health check, TensorBoard and the webhook."""
