"""The ops' derivatives, and the order in which their backward ops run."""
