"""Starts ranks: cold, or warm from a template process that has already made their imports."""
