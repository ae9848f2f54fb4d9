"""What a spec does on one system: a few kinds of step, their checks and the optimiser."""
