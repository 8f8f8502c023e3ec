"""The update: the usual training step, and the learning rates."""
