"""Runs a Lightning job as it is: `from trainbus.lightning import Trainer`."""

from trainbus.lightning.trainer import Trainer

__all__ = ["Trainer"]
