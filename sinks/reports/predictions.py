"""Each validation's records as JSON files."""

import glob
import math
import os
import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainbus._common import aio, claims
from trainbus._common.files import StrPath, resolve
from trainbus._common.text import to_json
from trainbus.engine import RunStart, Traits, ValEnd, pause
from trainbus.sinks.support import changes

SLICE_RECORDS = 200


class Predictions:
    """Writes each validation's records as JSON lists, in data order, in the background.

    A split whose step returns no records gets no file.

    Args:
        template: The path of a file. It may use `{split}`, `{epoch}` and `{step}`.

    Example:
        >>> from trainbus import Eval, Predictions
        >>> def predict(batch):
        ...     return [{"label": label} for label in model(batch[0]).argmax(1)]
        >>> trainer = trainer.attach(Predictions("predictions/{split}-{epoch}.json"))
        >>> result = trainer.fit(train_loader, epochs=1, evals={"val": Eval(val_loader, predict)})
    """

    traits = Traits(fork_safe=True)

    def __init__(self, template: StrPath) -> None:
        template = os.fspath(template)
        try:
            pieces = list(string.Formatter().parse(template))
            template.format(split="val", epoch=1, step=1)
        except (KeyError, IndexError, ValueError, AttributeError):
            raise ValueError(
                f"{template!r} may use {{split}}, {{epoch}} and {{step}}. Double any other brace."
            ) from None
        self._template = os.path.expanduser(template)
        self._base = Path.cwd()
        self.name = Path(template).name
        fixed = ""
        for text, field, _, _ in pieces:
            fixed += text
            if field is not None:
                fixed = os.path.dirname(fixed)
                break
        # Each checkpoint waits for a writer that has `outputs`, so a kill cannot leave a validation
        # that is saved but not written.
        self.outputs = (resolve(fixed),) if fixed else ()

    async def on_run_start(self, event: RunStart) -> None:
        if changes.first_bad_step(event) < math.inf:
            await aio.run(self._delete_after, event.step)

    def _delete_after(self, step: int) -> None:
        """After a roll-back an epoch ends at another step, so its file would not be replaced."""
        pieces = [(text, field) for text, field, _, _ in string.Formatter().parse(self._template)]
        wildcards = "".join(glob.escape(text) + "*" * bool(field) for text, field in pieces)
        groups = {None: "", "step": r"(\d+)", "epoch": r"\d+"}
        pattern = "".join(re.escape(text) + groups.get(field, ".*") for text, field in pieces)
        for name in glob.glob(wildcards, root_dir=self._base):
            match = re.fullmatch(pattern, name)
            if match and match.groups() and int(match[1]) > step:
                claims.require_own((self._base / name).resolve())
                (self._base / name).unlink(missing_ok=True)

    async def on_val_end(self, event: ValEnd) -> None:
        paths = {split: self._path(split, event) for split in event.records}
        if len(set(paths.values())) < len(paths):
            raise ValueError(f"{list(paths)} would share one file. Put {{split}} in the template.")
        for split, path in paths.items():
            await aio.atomic_write(path, await json_list(event.records[split], SLICE_RECORDS))

    def _path(self, split: str, event: ValEnd) -> Path:
        safe = re.sub(r'^\.|[\\:*?"<>|%\x00-\x1f]', lambda m: f"%{ord(m[0]):02X}", split)
        return self._base / self._template.format(split=safe, epoch=event.epoch, step=event.step)


async def json_list(records: Sequence[Mapping[str, Any]], at_a_time: int) -> bytes:
    slices = []
    for start in range(0, len(records), at_a_time):
        slices.append(to_json(records[start : start + at_a_time])[1:-1])
        await pause()  # Encoding holds the interpreter, which training needs between torch calls.
    return b"[%s]\n" % b",\n".join(slices)
