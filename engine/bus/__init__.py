"""Events out and commands back: the signals, their subscribers, and the writers' threads."""
