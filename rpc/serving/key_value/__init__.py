"""`rpc.kv`."""
