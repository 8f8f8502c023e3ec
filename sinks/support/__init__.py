"""Tools that all subscribers share: files, text and the console."""
