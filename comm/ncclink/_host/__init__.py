"""Where the build puts the host library."""
