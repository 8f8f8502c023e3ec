"""What the plug-ins for Lightning and Hugging Face share."""
