"""Turns values into the bytes and buffers of a frame, and back. Nothing here sends or receives."""
