"""Runs a Hugging Face `Trainer`'s job as it is: `trainbus.hf.train(trainer)`."""

from trainbus.hf.entry import explain, train

__all__ = ["explain", "train"]
