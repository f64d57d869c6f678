"""`@serial` objects."""
