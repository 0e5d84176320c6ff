"""Noticing that ranks do not make the same calls."""
