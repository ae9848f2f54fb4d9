"""Local values, gradients and full sums of projected states."""
