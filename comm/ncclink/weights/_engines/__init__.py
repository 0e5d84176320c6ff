"""Pushes weights to inference servers that know nothing of ncclink."""
