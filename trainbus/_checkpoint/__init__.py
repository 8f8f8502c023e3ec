"""A checkpoint's layout and files. The engine reads them, and the sinks write them."""
