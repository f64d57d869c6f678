"""Who owns and who holds each value."""
