"""A run that is live: commands to it, and watching it."""
