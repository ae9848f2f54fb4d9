"""Config file readers, the run file schema and source locations. Nothing here imports JAX."""
