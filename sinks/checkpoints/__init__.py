"""Checkpoints: when to save (`saver`), what to keep (`ranking`), how to commit (`store`)."""
