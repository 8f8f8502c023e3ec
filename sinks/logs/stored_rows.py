"""Compares the steps that `explain` makes again with a log's file, which it only reads."""

from collections.abc import Callable, Sequence

from trainbus.engine import IterEnd
from trainbus.sinks.logs.redone import LoggedRow, is_same
from trainbus.sinks.logs.row_file import RowFile
from trainbus.sinks.logs.windows import Sums, add_step, means_of


class StoredRows:
    """A `RunLog`. `window` gives the log's restored sums, and `drops` is as in `RedoneSteps`."""

    def __init__(self, file: RowFile, window: Callable[[], Sums], drops: bool) -> None:
        self._file, self._window, self._drops = file, window, drops

    def _rows(self, first: int, last: float) -> dict[int, LoggedRow]:
        rows = (each for each in self._file.rows() if each.kind == "iter_end")
        return {each.step: each for each in rows if first <= each.step <= last}

    def next_row(self, step: int) -> int | None:
        rows = (each.step for each in self._file.rows() if each.kind == "iter_end")
        return next((each for each in rows if each >= step), None)

    def compare(self, steps: Sequence[IterEnd]) -> tuple[int, str | None]:
        rows, met = self._rows(steps[0].step, steps[-1].step), 0
        restored = self._window() if steps[0].step > 1 else {}
        sums, epoch = {name: list(pair) for name, pair in restored.items()}, steps[0].epoch
        for event in steps:
            if self._drops and event.epoch != epoch:
                sums, epoch = {}, event.epoch
            add_step(sums, event)
            if (row := rows.get(event.step)) is None:
                continue
            means = means_of({name: pair for name, pair in sums.items() if pair[1]})
            for name, own in {**event.rates, **event.metrics}.items():
                logged = row.values.get(column := self._file.column(name))
                if logged is None or "time" in name.split("/"):
                    continue
                now, rounding = means.get(name, own), row.rounding.get(column, 0.0)
                # A window of one step is written with no arithmetic.
                if not (is_same(logged, now, rounding) or is_same(logged, own, rounding)):
                    return met, f"{name} at step {row.step:,} is {now!r}, and was {logged!r}"
            sums, met = {}, event.step
        return met, None
