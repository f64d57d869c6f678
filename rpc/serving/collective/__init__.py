"""`barrier`, `all_gather` and `broadcast`."""
