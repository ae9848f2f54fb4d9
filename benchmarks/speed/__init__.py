"""The parts of suite.py. A peer's modules do not import projdsl, so its environment need not have it."""
