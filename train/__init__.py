"""Gradients, optimizers and modules across workers."""
