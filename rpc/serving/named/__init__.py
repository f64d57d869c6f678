"""Services: objects that have a name, and outlive a restart of their worker."""
