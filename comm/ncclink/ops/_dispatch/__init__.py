"""Gets an op's call to its kernel, and the kernel's call to the group."""
