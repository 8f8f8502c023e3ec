"""Which rank takes which of a pass's batches, and what seeds each. Batches count from 0."""

from dataclasses import dataclass

import torch

from trainbus.engine.runtime import rng

STEP, UPDATE, HANDLERS, OPENING = 1, 2, 3, 4
"""What the random streams are seeded for, besides loading."""


@dataclass(slots=True)
class Turns:
    """The ranks take batches in turn, beginning with rank 0 at batch `start`.

    For data that is not shared among ranks, there is one rank, which takes all batches.
    """

    rank: int = 0
    world: int = 1
    window: int | None = None
    """`global_batches`. The turns then begin again with each update, and all draws are seeded."""
    device: torch.device | None = None
    seed: int = 0
    start: int = 0
    """Without a window, the batches before this one were trained on by an earlier attempt."""
    pass_number: int = 0

    @property
    def is_split(self) -> bool:
        return self.world > 1 or self.window is not None

    def number(self, own: int) -> int:
        """The place in the pass of one of this rank's batches."""
        if not self.window:
            return self.start + self.rank + own * self.world
        head = self._among(self.start)
        if own < head:
            return self.rank + own * self.world
        updates, turn = divmod(own - head, self._among(self.window))
        return self.start + updates * self.window + self.rank + turn * self.world

    def count(self, total: int) -> int:
        """How many of the first `total` batches are this rank's."""
        window = self.window or self.world
        head = self._among(min(self.start, total)) if self.window else 0
        updates, rest = divmod(max(total - self.start, 0), window)
        return head + updates * self._among(window) + self._among(rest)

    def _among(self, batches: int) -> int:
        return len(range(self.rank, batches, self.world))

    def width(self, done: int) -> int:
        """How many ranks have a batch in the next turn. The update may end before all do."""
        window = self.window or self.world
        return min(self.world, window - (done - self.start) % window)

    def seed_of_pass(self, number: int) -> int:
        return rng.mix(self.seed, number)

    def seed_streams(self, number: int, *purpose: int) -> None:
        """Seed the global streams for a batch. With no `purpose`, use the worker's seed for it."""
        rng.seed(rng.mix(self.seed_of_pass(self.pass_number), number, *purpose), self.device)
