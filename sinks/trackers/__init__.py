"""Experiment trackers. Each run here is one run there, even across kills and resumes."""
