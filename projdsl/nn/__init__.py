"""Flax wrappers for the steps of a plan, and the numerics beneath them."""
