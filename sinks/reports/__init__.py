"""What a run leaves for people to read: predictions, a results table and an HTML report."""
