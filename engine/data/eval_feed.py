"""A validation split's batches, and what its loader carries from one pass to the next."""

from collections.abc import Collection
from typing import Any, cast

from engine import schema
from engine.data.loader_state import LoaderState
from engine.data.passes import Batches
from engine.data.prefetch import Passes, PrefetchSource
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

    def prefetch(self) -> None:
        self._prefetch(Passes(are_epochs=False, repeat=self._isolate))

    def prepare(self) -> None:
        """Have the first batches loaded before the first pass opens."""
        if isinstance(self._source, PrefetchSource):
            self._source.prepare(1 if self._isolate else self._passes + 1)

    def open(self) -> None:
        self._passes = 1 if self._isolate else self._passes + 1
        self._measure_again()
        self._source.open(self._passes)
        self.taken = 0

    def state_dict(self) -> schema.EvalFeedState:
        state = cast(schema.EvalFeedState, self.loader_state.capture())
        if not self._isolate:
            state["passes"], state["values"] = self._passes, self.loader_state.unsaved_values()
        if self._saves_source():
            state["source"] = self._source.state_dict()
        return state

    def _saves_source(self) -> bool:
        return self.prefetches or (not self._isolate and self._source.kind == schema.SAMPLER_SOURCE)

    def load_state_dict(self, state: schema.EvalFeedState) -> list[str]:
        """Returns what could not be restored, if that bears on training."""
        problems = self.loader_state.mend(state)
        if "source" in state and self._saves_source():
            self._source.load_state_dict(state["source"])
        if self._isolate:
            return []
        self._passes = state.get("passes", 0)
        return problems + self.loader_state.check_values(state.get("values", {}))
