"""The update: the usual training step, and its parts."""
