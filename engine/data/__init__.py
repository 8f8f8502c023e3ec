"""Batches in: going through an epoch, and finding the place in it again after a resume."""
