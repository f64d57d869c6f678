"""Runs the same code on farcall and its peers. Start with `python -m benchmarks --help`."""
