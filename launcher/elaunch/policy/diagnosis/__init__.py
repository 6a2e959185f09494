"""Detecting that an attempt has hung or failed, and finding the culprit."""
