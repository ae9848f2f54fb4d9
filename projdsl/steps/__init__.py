"""Steps that are not sums over a group: correlation factors, a Lanczos step, total spin and conjugation."""
