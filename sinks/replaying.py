"""Sends a log's rows again, to subscribers that decide. No model is needed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trainbus._common import aio, files
from trainbus._common.files import StrPath, resolve
from trainbus.engine import (
    Change,
    Closed,
    Engine,
    EpochEnd,
    EpochStart,
    Event,
    IterEnd,
    Log,
    Rollback,
    RunStart,
    Save,
    ScaleLR,
    Stop,
    ValEnd,
    Validate,
)
from trainbus.sinks.logs.windows import ROW_KEYS
from trainbus.sinks.support.rows import Row, is_rate, read_rows

Command = Stop | Save | Validate | ScaleLR | Log | Rollback | Change


@dataclass(frozen=True)
class Replayed:
    """Where the rows ended, the reason if a subscriber stopped them, and each (step, command)."""

    step: int
    epoch: int
    reason: str | None
    commands: tuple[tuple[int, Command], ...]


def replay(log: StrPath | Iterable[Row], *subscribers: object) -> Replayed:
    """Send a log's rows again to the `def` handlers, on this thread, until one returns a `Stop`.

    There is one `IterEnd` for each row, not for each step. No `async def` handler runs. The result
    has the `step`, `epoch` and `reason` of the stop, and the `commands` that were returned.

    Args:
        log: A run folder, a `JsonlLog` file, or rows.
        *subscribers: What to send the rows to.

    Example:
        >>> from trainbus import EarlyStopping, JsonlLog, Monitor, replay
        >>> log = JsonlLog("log.jsonl")
        >>> result = trainer.attach(log).fit(train_loader, epochs=2, evals=evals)
        >>> replay("log.jsonl", EarlyStopping(Monitor("val/acc", "max"), patience=5)).epoch
        2
    """
    if isinstance(log, Iterable) and not isinstance(log, str):
        rows = list(log)
    else:
        path = resolve(log)
        rows = aio.retry(lambda: list(read_rows(path / files.LOG if path.is_dir() else path)))
    if not rows:
        raise ValueError("There is nothing to replay: the log has no rows")
    bus = Engine(lambda batch: None).attach(*subscribers).bus
    commands: list[tuple[int, Command]] = []
    stops: list[Stop] = []

    def send(event: Event) -> None:
        for _, answer in bus.signal(type(event)).send(event, _async_wrapper=_skip_writer):
            for command in answer if isinstance(answer, list) else filter(None, [answer]):
                commands.append((event.step, command))
                if isinstance(command, Stop):
                    stops.append(command)

    step = epoch = 0
    try:
        send(_start(rows))
        for row, following in zip(rows, [*rows[1:], {}], strict=True):
            if row["epoch"] != epoch and not stops:
                send(EpochStart(step, epoch := row["epoch"]))
            if stops and row["step"] != step:  # A stop takes effect once its boundary is over.
                break
            step = row["step"]
            ends_epoch = following.get("event") == "epoch_end" and following["step"] == step
            send(_event(row, ends_epoch))
    finally:
        send(Closed(step, epoch))
    stop = min(stops, key=lambda each: (not each.final, each.reason), default=None)
    return Replayed(step, epoch, stop.reason if stop else None, tuple(commands))


def _start(rows: list[Row]) -> RunStart:
    names = {name for row in rows if row["event"] == "val_end" for name in row if "/" in name}
    return RunStart(
        0,
        0,
        total_steps=rows[-1]["step"],
        total_epochs=rows[-1]["epoch"],
        steps_per_epoch=next((row["step"] for row in rows if row["event"] == "epoch_end"), None),
        splits=tuple(sorted({name.partition("/")[0] for name in names} - {"lr"})),
        writes=False,
    )


def _event(row: Row, ends_epoch: bool) -> IterEnd | ValEnd | EpochEnd:
    numbers = {name: float(value) for name, value in row.items() if name not in ROW_KEYS}
    rates = {name: numbers.pop(name) for name in list(numbers) if is_rate(name)}
    where = row["step"], row["epoch"], numbers
    if row["event"] == "iter_end":
        return IterEnd(*where, dict.fromkeys(numbers, 1), rates)
    if row["event"] != "val_end":
        return EpochEnd(*where)
    splits = tuple(dict.fromkeys(name.partition("/")[0] for name in numbers))
    return ValEnd(*where, ends_epoch=ends_epoch, splits=splits)


def _skip_writer(handler: object) -> Callable[[object], None]:
    return lambda event: None
