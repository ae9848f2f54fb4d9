"""Markov chain sampling of projected states."""
