"""Where people already look: Prometheus, a health check, TensorBoard and a webhook.

The head's launcher feeds them the journal's lines. Whatever could block has a thread of its own.
"""
