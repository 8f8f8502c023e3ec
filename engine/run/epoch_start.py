"""Calls `EpochStart` handlers again on a resume in mid-epoch, to restore what they set."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trainbus._checkpoint import schema
from trainbus._common.trees import size_in_bytes
from trainbus.engine.bus.signals import Bus
from trainbus.engine.data.feed import Feed
from trainbus.engine.events import EpochStart
from trainbus.engine.run.parts import SMALL_STATE_BYTES, Draft, Entries, Part, Restore, Structure
from trainbus.engine.run.position import Position
from trainbus.engine.runtime import rng
from trainbus.engine.state.copying import Copy, Unsavable
from trainbus.engine.state.registry import State
from trainbus.engine.state.subscriber_states import SubscriberStates, deciders_of


@dataclass
class EpochSettings(Part):
    """Saves the random streams and small states from before `EpochStart`, for the second call.

    That call's commands and events are dropped, and the checkpoint is loaded again afterwards.
    """

    bus: Bus
    state: State
    subscribers: SubscriberStates
    feed: Feed
    position: Position
    device: torch.device
    structure: Structure
    entries: Entries
    is_saved: bool

    def __post_init__(self) -> None:
        self._before: schema.BeforeEpochStart | None = None

    @contextlib.contextmanager
    def around_handlers(self) -> Iterator[None]:
        self._before = None
        if not (self.is_saved and self.bus.epoch_start.users_handlers):
            yield
            return
        self._before = {
            **self.feed.loader_state.capture(),
            "step": self.position.step,
            "tuning": self.structure.changes(),
            "streams": rng.capture(self.device),
            "state": _small(self.state.state_dict(self.state.other_names())),
            "subscribers": _small(self._deciders_states()),
        }
        with self.feed.check.around_handlers(at_start=True):
            yield

    def _deciders_states(self) -> dict[str, Any]:
        return {label: each.state_dict() for label, each in deciders_of(self.bus).items()}

    def save(self, draft: Draft) -> None:
        if self._before and self.position.in_epoch:
            draft.own["epoch_start"] = self._before

    def finish(self, restore: Restore) -> None:
        self._before = before = restore.own.get("epoch_start")
        if not (before and self.bus.epoch_start.users_handlers and self.position.in_epoch):
            return
        after = schema.decode_arrays(Copy().take(self._deciders_states(), "a subscriber's state"))
        # `RunStart` may have changed the rates, so keep the live groups, not the checkpoint's.
        groups = [copy.deepcopy({**each, "params": None}) for each in self._groups()]
        try:
            self._call_handlers(restore, before)
        except Exception as error:  # The handlers worked once, so this must not block a resume.
            restore.warn(f"an EpochStart handler raised {error!r} when it was called again.")
        self.structure.go_to(restore)
        self.structure.load(restore)
        self.entries.load_saved(restore)
        self.subscribers.load(after)
        for group, settings in zip(self._groups(), groups, strict=True):
            for key, value in settings.items():
                if isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(value)
                elif key != "params":
                    group[key] = value

    def _call_handlers(self, restore: Restore, before: schema.BeforeEpochStart) -> None:
        state, layout = self.state, restore.layout.copy()
        layout.pop("aliases", None)
        self.structure.go_to(restore, before["tuning"])
        state.load_state_dict(
            {k: v for k, v in before["state"].items() if k in state.parts}, layout
        )
        self.subscribers.load(before["subscribers"])
        self.feed.loader_state.mend(before)
        rng.restore(before["streams"], self.device)
        with self.bus.unheard(), self.position.as_at(before["step"]):
            for handler in self.bus.epoch_start.users_handlers:
                handler(EpochStart(before["step"], self.position.epoch))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self.state.optimizers.values() for group in each.param_groups]


def _small(states: dict[str, Any]) -> dict[str, Any]:
    """Copy the states that are small enough to keep in every checkpoint of the epoch."""
    found = {}
    for name, each in states.items():
        with contextlib.suppress(Unsavable):  # The first save reports this error.
            if size_in_bytes(each) < SMALL_STATE_BYTES:
                found[name] = Copy().take(each, name)
    return found
