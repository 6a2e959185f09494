"""Detects that an attempt has hung or failed, and finds the culprit."""
