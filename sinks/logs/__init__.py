"""Logs: `metric_log` makes the rows, and each other module writes or reads one format."""
