"""Rows, the config and logged media, in Weights & Biases."""

import html
import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainbus._common.text import to_json
from trainbus.engine import Logged, RunEnd
from trainbus.sinks.support import packages, pictures
from trainbus.sinks.trackers.tracker import Points, Tracker, has_gone_wrong

LAST_STEPS = "_trainbus_last_steps"
"""The key in the run's summary that tells a resume what the server has."""


class WandbLog(Tracker):
    """Logs to one W&B run, across kills and resumes. It needs the `wandb` extra.

    The curves are drawn against the value `step`. The attribute `run` is W&B's open run.

    Args:
        project: The W&B project.
        config: Settings, besides the `config` of a `RunFolder`.
        init: More arguments for `wandb.init`, such as `name`, `dir` or `mode`.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`. By default
            a failing tracker only warns.

    Example:
        >>> from trainbus import WandbLog
        >>> log = WandbLog("digits", init={"mode": "offline"})
        >>> result = trainer.attach(log).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        init: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._wandb = packages.optional("wandb", "wandb")
        super().__init__(self._wandb.Run, config, **options)
        self._init = {"project": project, **(init or {})}
        self.run: Any = None

    def _open(self, key: str, config: dict[str, Any]) -> dict[str, int]:
        # With the console left alone, W&B does not replace the streams that training prints to.
        fixed = {
            "id": key,
            "name": self._folder_name(),
            "resume": "allow",
            "reinit": "create_new",
            "settings": {"console": "off"},
        }
        try:
            self.run = run = self._wandb.init(**{**fixed, **self._init})
        except self._wandb.errors.CommError as error:
            raise ConnectionError(
                f'{error} If the run {key} was deleted in W&B, pass init={{"id": "a-new-id"}}.'
            ) from error
        run.config.update(config, allow_val_change=True)
        run.define_metric("*", step_metric="step")
        self._last_steps: dict[str, int] = json.loads(run.summary.get(LAST_STEPS, "{}"))
        if run.offline:  # Each attempt has a folder of its own, and `wandb sync` joins them.
            for row in offline_history(Path(run.dir).parent.parent, run.id):
                self._last_steps |= dict.fromkeys(row, row.get("step", -1))
        return dict(self._last_steps)

    def _send(self, points: Points) -> None:
        for step, values in points:
            self._log(step, values)
        self.run.summary[LAST_STEPS] = json.dumps(self._last_steps)

    def _log(self, step: int, values: Mapping[str, object]) -> None:
        self.run.log({**values, "step": step})
        self._last_steps |= dict.fromkeys(values, step)

    def _send_media(self, event: Logged) -> None:
        wandb = self._wandb
        values = {name: wandb.Image(pictures.to_pil(each)) for name, each in event.images.items()}
        for name, text in event.text.items():
            values[name] = wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
        for name, table in event.tables.items():
            columns = pictures.columns_of(table)
            data = json.loads(to_json([[row.get(column) for column in columns] for row in table]))
            values[name] = wandb.Table(columns=columns, data=data, allow_mixed_types=True)
        if new := {k: v for k, v in values.items() if event.step > self._last_steps.get(k, -1)}:
            self._log(event.step, new)

    def _close(self, event: RunEnd) -> None:
        self.run.finish(exit_code=int(has_gone_wrong(event)))


def offline_history(folder: Path, run_id: str) -> Iterator[dict[str, Any]]:
    """The rows that a run's offline attempts have on disk. A nested value is under its top key."""
    messages = packages.optional("wandb.proto.wandb_internal_pb2", "wandb")
    for path in sorted(folder.glob(f"offline-run-*/run-{run_id}.wandb")):
        for data in _records(path.read_bytes()):
            if items := messages.Record.FromString(data).history.item:
                yield {
                    item.key or item.nested_key[0]: json.loads(item.value_json) for item in items
                }


def _records(log: bytes) -> Iterator[bytes]:
    """The whole records in LevelDB's log format, for which the client has no reader.

    After a header of 7 bytes come blocks of 32 KB. A record is cut into pieces that fit them, each
    with a checksum, a length and a kind.
    """
    block, header, whole, last = 32768, 7, 1, 4
    at, pieces = header, b""
    while True:
        if (left := block - at % block) < header:
            at += left
        if at + header > len(log):
            return
        _, length, kind = struct.unpack_from("<IHB", log, at)
        at += header + length
        if at > len(log) or not kind:
            return
        pieces += log[at - length : at]
        if kind in (whole, last):
            yield pieces
            pieces = b""
