"""Subscribers that steer a run: monitors, learning-rate schedules and reasons to stop."""
