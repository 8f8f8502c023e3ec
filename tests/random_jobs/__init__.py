"""Jobs composed at random, each run by hand, by the engine, and by the engine with stops."""
