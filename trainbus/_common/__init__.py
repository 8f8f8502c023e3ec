"""What both `engine` and `sinks` are built on. It imports neither, and none of it is public."""
