"""Checks that a resumed run has the same data as before."""

import contextlib
import zlib
from collections.abc import Collection, Iterator, Sized
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, SubsetRandomSampler
from torch.utils.weak import WeakIdKeyDictionary

from trainbus._checkpoint import schema
from trainbus.engine.data.loader_state import NEAR, LoaderState
from trainbus.engine.data.loaders import LISTS, length_of
from trainbus.engine.data.search import attributes, search
from trainbus.engine.errors import warn_inexact
from trainbus.engine.runtime.checksums import SAMPLE, checksum, fingerprint

EPOCHS_REMEMBERED = 1000
REMEDY = "If it has state of its own, give it state_dict and load_state_dict methods"
OTHER_DATA = (
    "If the script splits or shuffles its data at random, seed the split. If the data keeps a "
    "count or a place of its own, or a handler edits it, give it state_dict and "
    "load_state_dict methods"
)
_READ_HERE: Any = WeakIdKeyDictionary()
"""For each dataset that this process has trained on, its latest epoch and first batch."""


class DataCheck:
    """Detects changed data. Other indices are proof, and another first batch is only a hint."""

    def __init__(
        self, data: object, loader: LoaderState, state: Collection[object], is_active: bool
    ) -> None:
        self._data, self._loader, self._state, self.is_active = data, loader, state, is_active
        self.first: schema.FirstBatch | None = None
        self.set_at_start = False
        """Whether `EpochStart` handlers edit the loader."""
        self._first_settings: dict[str, str] | None = None
        self._by_epoch: dict[int, int] = {}
        """The fingerprints of the first batches, to compare after a roll-back."""
        self._samples = self._sample_sets() if is_active else {}
        self._selections, self._run_picks_samples = self._chosen(), False

    def _choosers(self) -> Iterator[tuple[str, object]]:
        """Yield the lengths and indices that decide which samples a loader has, by path."""
        data = self._data
        if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
            return
        yield "len(data.dataset)", length_of(data.dataset)
        holders: list[tuple[str, Any]] = [("data.sampler", data.sampler)]
        holders.append(("data.dataset", data.dataset))
        for path, each in holders:
            if isinstance(each, Subset | SubsetRandomSampler):
                yield f"{path}.indices", each.indices
            if isinstance(each, Subset):
                holders.append((f"{path}.dataset", each.dataset))
            elif isinstance(each, ConcatDataset):
                holders += [(f"{path}.datasets[{n}]", x) for n, x in enumerate(each.datasets[:32])]

    def _sample_sets(self) -> dict[str, int]:
        """Checksums of the lengths and indices, which do not depend on the indices' order."""
        found = {}
        for path, each in self._choosers():
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Not numeric.
                values = np.sort(np.asarray(each, dtype=np.int64), axis=None)
                found[path] = zlib.crc32(values.data) if isinstance(each, Sized) else int(values[0])
        return found

    def _chosen(self) -> dict[str, int]:
        """Quick checksums of the lengths and indices, and of a sampler's weights."""
        found = {path: checksum(each, 64 * SAMPLE) for path, each in self._choosers()}
        weights = attributes(getattr(self._data, "sampler", None)).get("weights")
        if isinstance(weights, Tensor | np.ndarray):
            found["data.sampler.weights"] = checksum(weights)
        return found

    def other_samples(self, saved: schema.DataChecks, may_be_resized: bool) -> str | None:
        """Say how the script now builds another training set, or None unless that is certain."""
        if saved["run_picks_samples"] or self._read_here():
            return None
        for path, now in self._samples.items():
            if (then := saved["samples"].get(path, now)) != now:
                if not path.startswith("len"):
                    return f"{path} differ from those trained on"
                return None if may_be_resized else f"it had {then:,} samples and has {now:,}"
        return None

    def _read_here(self) -> tuple[int, int] | None:
        with contextlib.suppress(TypeError):  # A list cannot be referred to weakly.
            return _READ_HERE.get(getattr(self._data, "dataset", self._data))  # type: ignore[no-any-return]
        return None

    def has_just_read(self, epoch: int) -> bool:
        """Whether an earlier `fit` in this process has just read that epoch of this dataset."""
        return self.first is not None and self._read_here() == (epoch, self.first["fingerprint"])

    def _settings(self) -> dict[str, str]:
        """The numbers, text and vectors near the top of the loader, including any counters."""
        found = [] if type(self._data) in LISTS else search(self._data, self._state, NEAR)
        return {each.path: repr(_setting(each.value))[-100:] for each in found}

    @contextlib.contextmanager
    def around_handlers(self, at_start: bool) -> Iterator[None]:
        """Note which of the loader's settings the `EpochStart` or `EpochEnd` handlers change."""
        before = self._settings() if self.is_active else {}
        yield
        now = self._settings() if self.is_active else {}
        edits = {path: each for path, each in now.items() if before.get(path, each) != each}
        if at_start:
            self.set_at_start |= now != before
        elif edits and self.first:
            self.first["set_at_end"] = edits

    def note_first(self, epoch: int, batch: object) -> None:
        now, known = fingerprint(batch), self._by_epoch
        self.first = {"fingerprint": now, "set_at_start": self.set_at_start}
        self._first_settings = self._settings()
        with contextlib.suppress(TypeError):
            _READ_HERE[getattr(self._data, "dataset", self._data)] = epoch, now
        known.pop(epoch - EPOCHS_REMEMBERED, None)
        before, known[epoch] = known.get(epoch, now), now
        if before != now:
            warn_inexact(
                f"after the roll-back, epoch {epoch} begins with another batch than before, so the "
                f"data was not put back. {REMEDY}. If it can be read only once, open it in "
                "__iter__."
            )

    def forget_after(self, epoch: int) -> None:
        self._by_epoch = {each: x for each, x in self._by_epoch.items() if each <= epoch}

    def state_dict(self) -> schema.DataChecks:
        chosen, settings = self._chosen(), self._settings() if self.first else None
        self._run_picks_samples |= any(chosen.get(x) != self._selections[x] for x in self._samples)
        return {
            "samples": self._samples,
            "run_picks_samples": self._run_picks_samples,
            "chosen": chosen,
            "first": self.first and self.first.copy(),
            "edited": _summed(settings) if settings and settings != self._first_settings else None,
        }

    def load_state_dict(self, saved: schema.DataChecks) -> None:
        """Load the saved checks. Call this before reading any batch, which may change a counter."""
        self.first = first = saved["first"]
        self._run_picks_samples = saved["run_picks_samples"]
        if self._run_picks_samples:
            self._samples = {
                path: x for path, x in saved["samples"].items() if path in self._samples
            }
        self.set_at_start |= bool(first and first["set_at_start"])
        self._as_built = self._settings() if first and "set_at_end" in first else {}

    def differences(
        self,
        saved: schema.DataChecks,
        epoch: int,
        mid_epoch: bool,
        reread: list[int],
        seen: list[str],
    ) -> list[str]:
        """List how the data differs, once its place is found. `seen` has earlier findings."""
        first, settings = self.first, self._settings()
        self._first_settings = None if saved["edited"] else settings
        # After a roll-back to step 0, the data still has the last epoch that it was given.
        is_set_anew = self.set_at_start or (not epoch and self._read_here())
        for path, now in self._chosen().items() if mid_epoch or not is_set_anew else ():
            if saved["chosen"].get(path, now) != now:
                return [f"{path} is not as it was when the run was saved. {OTHER_DATA}"]
        if first is None or self._loader.follows_the_run():
            return seen
        for path, value in first.get("set_at_end", {}).items():
            if value not in (self._as_built.get(path), settings.get(path, value)):
                return [f"a handler had set {path}, which is not saved. {REMEDY}"]
        if len(set(reread)) > 1:
            workers = ", and set num_workers=0" * bool(getattr(self._data, "num_workers", 0))
            return [
                "the same samples gave two different batches, so the dataset keeps state that is "
                f"not saved, or draws from a generator that is not. {REMEDY}{workers}"
            ]
        # A handler's edit since the first batch explains the difference, if it has been restored.
        is_explained = saved["edited"] == _summed(settings)
        if not reread or reread[0] == first["fingerprint"] or is_explained or seen:
            return seen
        return [f"epoch {epoch} now begins with another batch than it did. {OTHER_DATA}"]


def _summed(settings: dict[str, str]) -> int:
    return zlib.crc32(repr(list(settings.values())).encode())


def _setting(value: Any) -> object:
    kind = type(value)
    if kind in (bool, int, float, str):
        return value
    if kind is FunctionType:
        return value.__qualname__
    if kind in (Tensor, np.ndarray) and value.ndim < 2:
        return checksum(value, SAMPLE)
    if kind is list and value and type(value[0]) in (int, float):
        return len(value), checksum(value, 32)
    return kind.__qualname__
