"""Numbers out: reading a step's metrics, and bringing them to the host."""
