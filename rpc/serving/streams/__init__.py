"""Generators whose items another worker reads."""
