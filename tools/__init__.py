"""The `farcall` command and the pytest plugin."""
