"""Several processes as one run: their group, their messages, and a model spread over them."""
