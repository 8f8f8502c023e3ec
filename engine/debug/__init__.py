"""Looking inside a run: `Engine.explain` and `Engine.find_lr`."""
