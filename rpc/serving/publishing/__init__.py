"""`Latest`."""
