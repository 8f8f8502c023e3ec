"""What `MlflowLog` and `WandbLog` share: the run's identity, and sending each value once."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from trainbus._common.files import CHECKPOINTS, short_name_of_run
from trainbus._common.masking import masked
from trainbus._common.text import to_json
from trainbus.engine import Logged, RunEnd, RunStart
from trainbus.sinks.logs.metric_log import MetricLog
from trainbus.sinks.logs.windows import Scalars
from trainbus.sinks.support import changes, jitter
from trainbus.sinks.support.rows import Row
from trainbus.sinks.support.status import status_of_end

T = TypeVar("T")
Points = list[tuple[int, dict[str, float]]]
"""Steps in order, each with its values by name."""


class Tracker(MetricLog):
    """Base for trackers. A subclass talks to its client, on this subscriber's thread.

    A checkpoint does not wait for a tracker, so a kill can leave the tracker behind or ahead. The
    checkpoint therefore holds the latest rows, which a resume sends again, except those that the
    tracker says it already has.
    """

    _resends = True

    def __init__(self, client: type, config: Mapping[str, Any] | None, **options: Any) -> None:
        if not isinstance(config, Mapping | None):
            raise TypeError(f"config must be a dict, such as vars(args); got {config!r:.60}")
        super().__init__(**{"errors": "warn", **options})
        self._client_class, self._config = client, dict(config or {})
        self._scalars: Scalars | None = None
        """None until the tracker's run is open."""
        self._media: deque[Logged] = deque()
        """The media that are held back, since a guard may still undo their step."""

    def _open(self, key: str, config: dict[str, Any]) -> dict[str, int]:
        """Find or make the run with this key. Returns the last step that it has of each metric."""
        raise NotImplementedError

    def _send(self, points: Points) -> None:
        raise NotImplementedError

    def _send_media(self, event: Logged) -> None:
        raise NotImplementedError

    def _close(self, event: RunEnd) -> None:
        raise NotImplementedError

    def _folder_name(self) -> str | None:
        """The name of the `RunFolder`, if there is one."""
        outputs = self._start.outputs
        folders = (each for each in outputs if each / CHECKPOINTS in outputs)
        return next(map(short_name_of_run, folders), None)

    def _call(self, call: Callable[..., T], *arguments: object) -> T:
        """Call the client, and keep it from drawing from `random`, which belongs to training."""
        jitter.install_switches(self._client_class)
        with jitter.private_draws():
            return call(*arguments)

    def _opened(self) -> Scalars:
        """Open the tracker's run if need be. If that fails, each later write tries again."""
        if self._scalars is None:
            start = self._start
            key = hashlib.sha256(f"{self._began()!r}{changes.lineage(start)}".encode()).hexdigest()
            config = masked({**start.config, **self._config})
            self._scalars = Scalars(self._call(self._open, key[:16], json.loads(to_json(config))))
        return self._scalars

    async def on_run_start(self, event: RunStart) -> None:
        self._start = event
        if not event.rolled_back:
            self._scalars = None
        kept = (each for each in self._media if event.rolled_back and each.step <= event.step)
        self._media = deque(kept)
        await super().on_run_start(event)
        with self._outliving_errors(rows=0):
            self._opened()

    def _has_bad_steps(self, first: int) -> None:
        super()._has_bad_steps(first)
        if self._scalars:
            self._scalars.forget_from(first)

    async def write(self, rows: list[Row]) -> None:
        scalars = self._opened()
        if points := [(row["step"], new) for row in rows if (new := scalars.new_in(row))]:
            self._call(self._send, points)

    async def _write_media(self, event: Logged) -> None:
        self._media.append(event)
        await self.flush()

    async def flush(self) -> None:
        await super().flush()  # The rows of earlier steps go first.
        while self._media and not self._may_be_undone(self._media[0].step):
            event = self._media.popleft()
            with self._outliving_errors(rows=1):
                self._opened()
                self._call(self._send_media, event)

    async def on_run_end(self, event: RunEnd) -> None:
        await super().on_run_end(event)
        if self._scalars:
            with self._outliving_errors(rows=0):
                self._call(self._close, event)


def has_gone_wrong(end: RunEnd) -> bool:
    return status_of_end(end.reason, end.final, end.failed) in ("failed", "diverged")
