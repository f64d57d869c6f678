"""Many workers as one. These are built on the public functions and the hooks."""
