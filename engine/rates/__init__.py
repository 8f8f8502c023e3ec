"""The learning rates and the other settings of optimizers and schedulers."""
