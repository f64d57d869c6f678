"""The values that this worker owns, and the references to them."""
