"""Calls between workers."""
