"""Reading one checkpoint file, and making sure that it is whole."""

import functools
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trainbus._checkpoint import archive, foreign, frozen, migration, schema, shards
from trainbus._checkpoint.schema import Places
from trainbus._checkpoint.weights import load_weights, named_weights
from trainbus._common import aio
from trainbus._common.files import StrPath, resolve


class DamagedCheckpoint(ValueError):
    """A checkpoint cannot be trusted. The message names the file and the cause.

    Example:
        >>> from pathlib import Path
        >>> from trainbus import Checkpoint, DamagedCheckpoint
        >>> size = Path("torn.pt").write_bytes(b"half a file")
        >>> try:
        ...     Checkpoint.read("torn.pt")
        ... except DamagedCheckpoint:
        ...     print("damaged")
        damaged
    """


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file that has been verified. Pass it to `fit(resume=...)`, or load it.

    Get one from `Checkpoint.read`, or from the `latest` and `best` of `Checkpoints` or `RunFolder`.

    Args:
        path: The `.pt` file.
        step: The number of updates made before it was saved.
        epoch: The epoch in which it was saved.
        metrics: That step's validation and epoch means, where there are any.

    Example:
        >>> from trainbus import Checkpoints
        >>> saver = Checkpoints("checkpoints")
        >>> result = trainer.attach(saver).fit(train_loader, epochs=1)
        >>> saver.latest().load_into(model)
    """

    path: Path
    step: int
    epoch: int
    metrics: Mapping[str, float] = field(repr=False)
    _places: Places = field(repr=False, compare=False)

    @classmethod
    def read(cls, path: StrPath) -> "Checkpoint":
        """Verify every byte of a file and its shared files, or raise `DamagedCheckpoint`.

        An I/O error says nothing about the file, so the read is retried, and the error then raised
        as it is. Another tool's checkpoint raises a `ValueError` that says how to use its weights.

        Args:
            path: A checkpoint's `.pt` file.
        """
        path = resolve(path)
        if aio.retry(path.is_dir):
            if advice := _advice_if_foreign(path):
                raise ValueError(advice)
            raise IsADirectoryError(f"{path} is a folder. Use RunFolder(folder).latest().")
        try:
            contents = aio.retry(archive.read, _verified, path)
            step, epoch, metrics = (contents[key] for key in ("step", "epoch", "metrics"))
        except Exception as error:
            if isinstance(error, migration.NewerFormat) or not archive.means_damage(error):
                raise
            if advice := _advice_if_foreign(path):
                # Under a name that a run gives its own files, the run must pass over it.
                in_our_place = re.fullmatch(r"(step|best)-\d{8,}\.pt", path.name)
                raise (DamagedCheckpoint if in_our_place else ValueError)(advice) from None
            cause = f"{type(error).__name__}: {error}"
            if isinstance(error, pickle.UnpicklingError):
                cause = "it holds objects that are not safe to load"
            raise DamagedCheckpoint(
                f"{path} is damaged or is not a trainbus checkpoint ({cause})"
            ) from error
        return cls(path, step, epoch, metrics, contents.get("best", {}))

    def load(self) -> dict[str, Any]:
        """The contents, on the CPU. `["state"]["model"]` is the plain model's state dict."""
        return aio.retry(archive.read, _whole, self.path)

    def load_into(self, model: torch.nn.Module, name: str | None = None) -> None:
        """Load the weights that validation scored: the optimizer's average, if there is one.

        The load is strict. If the weights do not fit, it raises and the model is as it was.

        Args:
            model: A plain or compiled model, or one in DDP, `DataParallel` or FSDP2.
            name: An entry of the engine's `state`, or a subscriber that saves weights. With only
                one module in `state`, it can be left out.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"load_into takes an nn.Module; got {type(model).__name__}")
        contents = self.load()
        if saved := contents["subscribers"].get("SavedFiles"):
            paths = [path for path, step in saved["steps"].items() if step == self.step]
            raise ValueError(
                "This run's weights are in the checkpoints of Lightning or of the Trainer, so load "
                f"them as you would without trainbus. For step {self.step}, those are {paths}, "
                f"from {self.path.parents[1]}."
            )
        weights = named_weights(contents)
        if name is None:
            modules = [each for each in contents["modules"] if weights[each]] or contents["modules"]
            if len(modules) != 1:
                raise ValueError(
                    f"{self.path} holds {len(modules)} modules. Say which weights to load with "
                    f"name=, one of {list(weights)}."
                )
            (name,) = modules
        if name not in weights:
            raise ValueError(
                f"{self.path} has no weights named {name!r}. Pass name=, one of {list(weights)}."
            )
        in_eval = contents["modes"].get(name)
        load_weights(model, weights[name], in_eval, f"{name!r} in {self.path}")

    def load_lazily(self) -> dict[str, Any]:
        """As `load`, but a sharded tensor stays on disk until a resume reads its own share."""
        read = functools.partial(_whole, lazily=True)
        return aio.retry(archive.read, read, self.path)


def ranking_of(checkpoint: Checkpoint) -> Places:
    """The run's best steps by each monitor, as they stood when the checkpoint was written."""
    return checkpoint._places


def _advice_if_foreign(path: Path) -> str | None:
    try:
        return aio.retry(foreign.advice_for_path, path)
    except Exception as error:
        if not archive.means_damage(error):
            raise
        return None


def _whole(path: Path, lazily: bool = False) -> dict[str, Any]:
    contents = migration.migrated(archive.load(path), str(path))
    contents = shards.assemble(path, frozen.assemble(path, contents, lazily), lazily=lazily)
    return dict(schema.decode_arrays(contents))


def _verified(path: Path) -> dict[str, Any]:
    archive.check(path)
    if not foreign.is_ours(contents := archive.peek(path)):
        raise ValueError("it has no format")
    contents = migration.migrated(contents, str(path))
    shards.verify(path, contents)
    frozen.verify(path, contents)
    return contents
