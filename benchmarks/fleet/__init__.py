"""Weights to many hosts."""
