"""Optimization of variational states."""
