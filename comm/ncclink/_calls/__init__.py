"""The path of a call that moves data: its checks, groups, launching and waiting."""
