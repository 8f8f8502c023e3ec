"""The settings of optimizers and schedulers: finding what a script has edited, and applying that.

Loading a checkpoint undoes an edit, since torch saves settings with the state. So a checkpoint also
holds the settings as the script gave them, and an edit is a difference from those.
"""

import ast
import bisect
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from trainbus._checkpoint.schema import Contents, Edit, base_rate, saved_groups
from trainbus._common import torch_private
from trainbus.engine.bus.subscribers import held_by
from trainbus.engine.errors import warn_inexact
from trainbus.engine.rates.learning_rates import LearningRates
from trainbus.engine.state.registry import State

OfGroups = dict[str, list[dict[str, str]]]
"""For each optimizer, the settings of each group as text."""
_Values = tuple[tuple[str, Any, str], str, str, str]
"""A setting's place, and its values: in the first script, in this script, and at the save."""


class Settings:
    """Finds and applies edits. A scheduler's settings are the values that the run leaves alone."""

    def __init__(self, state: State, rates: LearningRates, holders: Mapping[str, object]) -> None:
        """`holders` are the objects that may be or hold a torch scheduler, by name."""
        held = ((name, x) for name, holder in holders.items() for x in held_by(holder, LRScheduler))
        self._schedulers = {name: each for name, each in held if hasattr(each, "last_epoch")}
        self._state, self._rates = state, rates
        self._script = {k: settings_of(each) for k, each in self._schedulers.items()}
        self._stepped_to = {name: each.last_epoch for name, each in self._schedulers.items()}
        self.of_groups = copy.deepcopy(state.settings)
        """The run's own settings. They are the script's until a checkpoint is loaded."""
        self._of_schedulers = {name: _as_text(each) for name, each in self._script.items()}

    @property
    def has_schedulers(self) -> bool:
        return bool(self._schedulers)

    def holders_of_schedulers(self, optimizer: object) -> list[str]:
        return [name for name, each in self._schedulers.items() if each.optimizer is optimizer]

    def of_schedulers(self) -> dict[str, dict[str, str]]:
        found = {}
        for name, each in self._schedulers.items():
            now = _as_text(settings_of(each)).items()
            unchanged = dict(sorted(self._of_schedulers[name].items() & now))
            found[name] = unchanged | {"last_epoch": str(each.last_epoch)}
        return found

    def load(self, saved: Contents) -> None:
        """Make the saved run's settings the current ones."""
        self.of_groups = _of_saved_run(saved, self._state.settings)
        for name, settings in saved["loop"]["schedulers"].items():
            self._of_schedulers[name] = dict(settings)

    def edits(self, saved: Contents, script: OfGroups, planned: Iterable[Edit]) -> list[Edit]:
        """What the script has edited, besides what the journal has `planned`.

        `script` has its optimizers' settings, with the groups in their saved order.
        """
        later = {(each["owner"], each["group"], each["key"]): each["now"] for each in planned}
        found = []
        for place, before, now, reached in (
            *_in_groups(saved, script),
            *self._in_schedulers(saved),
        ):
            before = later.get(place, before)
            if now != before and (now != reached or place in later):
                owner, group, key = place
                found.append(Edit(owner=owner, group=group, key=key, before=before, now=now))
        return found

    def _in_schedulers(self, saved: Contents) -> Iterator[_Values]:
        for name, script in self._script.items():
            old, at = saved["loop"]["schedulers"].get(name, {}), self._stepped_to[name]
            # Skip a scheduler that an earlier fit has stepped further: its progress differs too.
            if at <= 0 or str(at) == old.get("last_epoch"):
                for key in sorted(script.keys() & old.keys()):
                    yield (name, None, key), old[key], repr(script[key]), old[key]

    def words_for(self, edit: Edit) -> str:
        owner, group, key = edit["owner"], edit["group"], edit["key"]
        if group is None:
            owner = type(self._schedulers[owner]).__name__
        elif len(self._state.settings[owner]) > 1:
            owner = f"{owner} (group {group})"
        return f"{key} of {owner} goes from {edit['before']} to {edit['now']}"

    def apply(self, edits: Iterable[Edit]) -> None:
        touched = set()
        for edit in edits:
            try:
                touched.add(id(self._apply(edit)))
            except (LookupError, ValueError, SyntaxError):
                warn_inexact(
                    f"the journal sets {edit['key']} of {edit['owner']} to {edit['now']}, and this "
                    "script has no such setting. Build the job as it was."
                )
        for each in self._schedulers.values():
            if id(each.optimizer) in touched:
                rates = rates_by_formula(each) or ()
                for group, rate in zip(each.optimizer.param_groups, rates, strict=False):
                    self._rates.set_rate(group, rate)
        self._rates.apply([])

    def _apply(self, edit: Edit) -> object:
        """Apply one edit, and return the optimizer that it affects."""
        owner, index, key, text = edit["owner"], edit["group"], edit["key"], edit["now"]
        if index is None:
            scheduler, value = self._schedulers[owner], self._script[owner][key]
            value = copy.copy(value) if repr(value) == text else ast.literal_eval(text)
            set_setting(scheduler, key, value)
            self._of_schedulers[owner][key] = text
            return scheduler.optimizer
        optimizer = self._state.optimizers[owner]
        if key == "lr":
            group = optimizer.param_groups[index]
            self._rates.set_base_rate(group, float(text), float(edit["before"]))
            for each in self._schedulers.values():
                if each.optimizer is optimizer:
                    set_base_rate(each, index, float(text))
        else:
            optimizer.param_groups[index][key] = _value_of(text)
        self.of_groups[owner][index][key] = text
        return optimizer


def _of_saved_run(saved: Contents, script: OfGroups) -> OfGroups:
    return copy.deepcopy({**script, **saved["loop"]["settings"]})


def _in_groups(saved: Contents, script: OfGroups) -> Iterator[_Values]:
    then = _of_saved_run(saved, script)
    for name, now in script.items():
        groups = zip(now, then[name], saved_groups(saved["state"].get(name)), strict=False)
        for index, (new, old, group) in enumerate(groups):
            for key in sorted(new.keys() & old.keys() & group.keys()):
                reached = base_rate(group) if key == "lr" else group[key]
                yield (name, index, key), old[key], new[key], repr(reached)


def _as_text(settings: Mapping[str, object]) -> dict[str, str]:
    return {key: repr(value) for key, value in settings.items()}


def _value_of(text: str) -> object:
    """A sweep's values are often NumPy's, whose repr is like `np.float64(0.1)`."""
    return ast.literal_eval(text.replace("np.float64", ""))


PROGRESS = {"last_epoch", "_step_count", "_last_lr", "base_lrs"}
"""A scheduler's keys that are not settings. The base rates are compared in the optimizer."""

_BY_CLOSED_FORM = ("CosineAnnealingLR", "LinearLR", "ConstantLR", "PolynomialLR")
_BY_GET_LR = ("LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts")


def settings_of(scheduler: LRScheduler) -> dict[str, Any]:
    """A scheduler's settings by dotted path, since schedulers nest. A `Counter` is one setting."""
    return dict(_leaves(scheduler.state_dict(), ""))


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    if type(value) is dict:
        for key in value.keys() - PROGRESS:
            yield from _leaves(value[key], f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and value and type(value[0]) is dict:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}.{index}")
    elif " at 0x" not in repr(value):
        yield path, copy.copy(value)


def set_setting(scheduler: LRScheduler, path: str, value: object) -> None:
    place = state = scheduler.state_dict()
    *parents, last = path.split(".")
    for part in parents:
        place = place[int(part)] if isinstance(place, list) else place[part]
    place[last] = value
    scheduler.load_state_dict(state)


def set_base_rate(scheduler: Any, group: int, rate: float) -> None:
    if group < len(getattr(scheduler, "base_lrs", ())):
        scheduler.base_lrs[group] = rate
    for inner in torch_private.inner_schedulers(scheduler):
        set_base_rate(inner, group, rate)


def rates_by_formula(scheduler: Any) -> list[float] | None:
    """A scheduler's rates at this step, computed from its present settings.

    Returns None if it only multiplies the last rate, as `StepLR` does. Edits then act from now on.
    """
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        starts = [0, *torch_private.milestones(scheduler)]
        index = bisect.bisect_right(starts, scheduler.last_epoch) - 1
        inner = torch_private.inner_schedulers(scheduler)[index]
        inner.last_epoch = scheduler.last_epoch - starts[index]
        return rates_by_formula(inner)
    names = {kind.__name__ for kind in type(scheduler).__mro__}
    if names.intersection(_BY_CLOSED_FORM):
        return torch_private.closed_form_rates(scheduler)
    if names.intersection(_BY_GET_LR):
        return torch_private.rates_outside_a_step(scheduler)
    return None
