"""Errors, versions, argument readers, deadlines, the lock, and the registry of adapters."""
