"""A validation split's batches, and what its loader carries from one pass to the next."""

from collections.abc import Collection
from typing import Any, cast

from engine import schema
from engine.data.loader_state import LoaderState
from engine.data.passes import Batches
from engine.runtime.collectives import Collectives
from engine.runtime.device import Device


class EvalFeed(Batches):
    """A validation split. Unless it is isolated, each pass goes on from the one before."""

    def __init__(
        self,
        data: Any,
        device: Device,
        ranks: Collectives,
        limit: int | None,
        state: Collection[object],
        isolate: bool,
    ) -> None:
        super().__init__(data, device, ranks, limit)
        self.loader_state, self._isolate = LoaderState(data, state), isolate
        self._passes = 0
        if not isolate:
            self.loader_state.watch()

    def open(self) -> None:
        self._passes = 1 if self._isolate else self._passes + 1
        self._measure_again()
        self._source.open(self._passes)
        self.taken = 0

    def state_dict(self) -> schema.EvalFeedState:
        state = cast(schema.EvalFeedState, self.loader_state.capture())
        if not self._isolate:
            state["passes"], state["values"] = self._passes, self.loader_state.unsaved_values()
            if self._source.kind == schema.SAMPLER_SOURCE:
                state["source"] = self._source.state_dict()
        return state

    def load_state_dict(self, state: schema.EvalFeedState) -> list[str]:
        """Returns what could not be restored, if that bears on training."""
        problems = self.loader_state.mend(state)
        if self._isolate:
            return []
        self._passes = state.get("passes", 0)
        if "source" in state and self._source.kind == schema.SAMPLER_SOURCE:
            self._source.load_state_dict(state["source"])
        return problems + self.loader_state.check_values(state.get("values", {}))
