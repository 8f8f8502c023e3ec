"""What a checkpoint holds: its format, and copying the state to the host and back."""
