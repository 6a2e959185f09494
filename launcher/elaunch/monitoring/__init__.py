"""Prometheus metrics, the health check, TensorBoard, the trackers and the webhook."""
