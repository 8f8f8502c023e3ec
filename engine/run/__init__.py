"""One run, from wiring its parts to its end. Start with `loop.py`."""
