"""Remembers the latest steps' dataset indices, for messages. For the training thread."""

from collections import Counter, deque
from collections.abc import Iterable

from trainbus.engine.cadence import Every
from trainbus.engine.data.feed import Feed
from trainbus.engine.data.indices import as_indices, listed
from trainbus.engine.ranks.collectives import Collectives, in_turns
from trainbus.engine.run.config import FitConfig
from trainbus.engine.run.position import Position

REMEMBERED_BATCHES = 1024
"""Metrics can be 32 steps late, and a roll-back reaches further back."""


class Trail:
    """Costs one `append` per batch. The messages are built only when something has gone wrong."""

    def __init__(
        self, feed: Feed, position: Position, fit: FitConfig, ranks: Collectives, call: str | None
    ) -> None:
        self._call = call
        self._feed, self._position, self._fit, self._ranks = feed, position, fit, ranks
        self.is_kept = feed.indexed_loader is not None
        self._batches: deque[tuple[int, object]] = deque(maxlen=REMEMBERED_BATCHES)
        """Each batch's step, and the indices that the sampler gave for it."""

    def note_batch(self) -> None:
        self._batches.append((self._position.step + 1, self._feed.indices()))

    def clear(self) -> None:
        self._batches.clear()

    def indices(self, first: int, last: int) -> list[int]:
        """The known dataset indices of these steps. All ranks must call this."""
        own = [as_indices(each) for step, each in self._batches if first <= step <= last]
        return [index for batch in in_turns(self._ranks.gather(own)) for index in batch]

    def call(self, step: int, skipped: int = 0) -> str:
        """The call that explains a step, or the batches of its `skipped`-th roll-back."""
        fit = self._fit
        last = [f"skipped={True if skipped == 1 else skipped}"] if skipped else []
        if self._call:
            return (
                self._call.replace("STEP", str(step), 1)[:-1]
                + "".join(f", {x}" for x in last)
                + ")"
            )
        words = [str(step), "data"]
        words += [f"{k}={v}" for k, v in (("epochs", fit.epochs), ("steps", fit.steps)) if v]
        words += ["evals=evals"] if fit.evals else []
        if fit.evals and fit.eval_every != Every(epochs=1):
            words.append(f"eval_every={fit.eval_every}")
        words += ["eval_first=True"] if fit.eval_first else []
        words += [] if fit.seed_batches else ["seed_batches=False"]
        words += [f"start_at={fit.start_at}"] if any(fit.start_at) else []
        return f"trainer.explain({', '.join(words + last)})"

    def about(self, step: int, together: bool) -> str:
        """Name a step's samples and its `explain` call. `together` means all ranks call this."""
        indices = self.indices(step, step) if together or not self._ranks.is_distributed else []
        names = listed(indices, self._feed.indexed_loader)
        had = f"Step {step} had the dataset indices {names}. " if indices else ""
        return f"{had}To find the sample or the layer, call {self.call(step)}."

    def about_an_error(self, in_loader: bool) -> str:
        """Say in which step and batch the current error arose."""
        step, feed = self._position.step + 1, self._feed
        where = f"It failed in step {step}, in epoch {self._position.epoch}, "
        where += f"loading batch {feed.taken + 1}" if in_loader else f"on batch {feed.taken}"
        where += f" of rank {self._ranks.rank}" * self._ranks.is_distributed
        if self.is_kept:
            indices = as_indices(feed.indices_due() if in_loader else feed.indices())
            where += f", with the dataset indices {listed(indices, feed.data)}" if indices else ""
        return f"{where}. To find the sample or the layer, call {self.call(step)}."


def repeat_offenders(indices: Iterable[int], earlier: Iterable[Iterable[int]]) -> str:
    """Name the samples of this roll-back that were in the most `earlier` roll-backs too."""
    now = set(indices)
    counts = Counter(each for skipped in earlier for each in now.intersection(skipped))
    if not counts:
        return ""
    most = max(counts.values())
    found = sorted(each for each, count in counts.items() if count == most)
    who = f"Sample {found[0]} has" if len(found) == 1 else f"Samples {listed(found)} have"
    return f"{who} now been in {most + 1} skipped batches. "
