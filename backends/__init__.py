"""Moves frames between workers. Knows nothing of calls or pickles."""
