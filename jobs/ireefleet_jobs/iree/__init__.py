"""What we know of IREE: its flags, its backends, its targets and its releases."""
