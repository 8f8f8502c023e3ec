"""Experiment trackers: one run there for one run here, whatever happens to the process."""
