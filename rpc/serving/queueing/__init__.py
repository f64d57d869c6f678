"""`Queue`."""
