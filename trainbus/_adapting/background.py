"""Has another engine's file writes and logger calls made by trainbus's writers."""

from collections.abc import Callable
from dataclasses import dataclass

from trainbus import Event, Traits


@dataclass(frozen=True)
class AdapterSave(Event):
    """The writer gets copies of the arguments, on the host."""

    function: Callable[..., object]
    arguments: tuple[object, ...]


class AdapterLog(AdapterSave):
    """It has a writer of its own, so that a slow logger holds up no checkpoint."""


class CheckpointFiles:
    traits = Traits(fork_safe=True)
    outputs = ()
    """So a checkpoint of the run waits for the files that its state names."""

    async def on_adapter_save(self, event: AdapterSave) -> None:
        event.function(*event.arguments)


class Loggers:
    async def on_adapter_log(self, event: AdapterLog) -> None:
        event.function(*event.arguments)
