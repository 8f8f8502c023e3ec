"""Tools that all subscribers share: argument checks, files, text and the console."""
