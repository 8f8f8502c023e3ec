"""The settings of optimizers and schedulers: finding what a script has edited, and applying that.

Loading a checkpoint undoes an edit, since torch saves settings with the state. So a checkpoint also
holds the settings as the script gave them, and an edit is a difference from those.
"""

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from engine.errors import warn_inexact
from engine.schema import STARTING_RATE, Contents, Edit
from engine.state import schedulers
from engine.state.optimizers import base_rate, saved_groups
from engine.state.registry import State


class Settings:
    """For the training thread. A scheduler's settings are what the run itself has not changed."""

    def __init__(self, state: State, holders: Mapping[str, object]) -> None:
        self._state, self._schedulers = state, schedulers.schedulers_in(holders)
        self._script = {k: schedulers.settings_of(each) for k, each in self._schedulers.items()}
        self._stepped_to = {name: each.last_epoch for name, each in self._schedulers.items()}
        self.of_groups = copy.deepcopy(state.settings)
        """The run's own settings. They are the script's until a checkpoint is loaded."""
        self._of_schedulers = {name: _as_text(each) for name, each in self._script.items()}

    def of_schedulers(self) -> dict[str, dict[str, str]]:
        found = {}
        for name, each in self._schedulers.items():
            now = _as_text(schedulers.settings_of(each)).items()
            unchanged = dict(sorted(self._of_schedulers[name].items() & now))
            found[name] = unchanged | {"last_epoch": str(each.last_epoch)}
        return found

    def load(self, saved: Contents) -> None:
        """Take the saved run's settings for the run's own."""
        loop = saved["loop"]
        self.of_groups = copy.deepcopy({**self._state.settings, **loop["settings"]})
        for name in loop["settings"].keys() & self._state.settings.keys():
            first, latest = (
                loop["setup"][STARTING_RATE].get(name),
                saved_groups(saved["state"][name]),
            )
            _add_missing_rates(self.of_groups[name], first, latest)
        for name, settings in loop.get("schedulers", {}).items():
            self._of_schedulers[name] = dict(settings)

    def edits(self, saved: Contents, planned: Iterable[Edit]) -> list[Edit]:
        """After `load`: what the script has edited, besides what the journal has `planned`."""
        later = {(each["owner"], each["group"], each["key"]): each["now"] for each in planned}
        found = []
        for place, before, now, reached in (*self._in_groups(saved), *self._in_schedulers(saved)):
            before = later.get(place, before)
            if now != before and (now != reached or place in later):
                owner, group, key = place
                found.append(Edit(owner=owner, group=group, key=key, before=before, now=now))
        return found

    def _in_groups(self, saved: Contents) -> Iterator[tuple[tuple[str, Any, str], str, str, str]]:
        """Each setting's place, and its value: then, in the script, and where the run took it."""
        for name, script in self._state.settings.items():
            latest = saved_groups(saved["state"].get(name))
            groups = zip(script, self.of_groups[name], latest, strict=False)
            for index, (new, old, group) in enumerate(groups):
                for key in sorted(new.keys() & old.keys() & group.keys()):
                    reached = base_rate(group) if key == "lr" else group[key]
                    yield (name, index, key), old[key], new[key], repr(reached)

    def _in_schedulers(
        self, saved: Contents
    ) -> Iterator[tuple[tuple[str, Any, str], str, str, str]]:
        for name, script in self._script.items():
            old, at = saved["loop"].get("schedulers", {}).get(name, {}), self._stepped_to[name]
            # One that an earlier fit has stepped elsewhere differs in its progress too.
            if at <= 0 or str(at) == old.get("last_epoch"):
                for key in sorted(script.keys() & old.keys()):
                    yield (name, None, key), old[key], repr(script[key]), old[key]

    def words_for(self, edit: Edit, applied: bool) -> str:
        owner, group, key = edit["owner"], edit["group"], edit["key"]
        if group is None:
            owner = type(self._schedulers[owner]).__name__
        elif len(self.of_groups[owner]) > 1:
            owner = f"{owner} (group {group})"
        if applied:
            return f"{key} of {owner} goes from {edit['before']} to {edit['now']}"
        if key == "lr":
            change = f"was {edit['before']} and is {edit['now']}"
            return f"the starting rate of {owner} {change}, but the saved rate holds"
        return f"{owner} is built with {key}={edit['now']}, but the saved {edit['before']} holds"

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
                rates = schedulers.rates_by_formula(each) or ()
                for group, rate in zip(each.optimizer.param_groups, rates, strict=False):
                    _set_rate(group, "lr", rate)

    def _apply(self, edit: Edit) -> object:
        """Returns the optimizer that it bears on."""
        owner, index, key, text = edit["owner"], edit["group"], edit["key"], edit["now"]
        if index is None:
            scheduler, value = self._schedulers[owner], self._script[owner][key]
            value = copy.copy(value) if repr(value) == text else ast.literal_eval(text)
            schedulers.set_setting(scheduler, key, value)
            self._of_schedulers[owner][key] = text
            return scheduler.optimizer
        optimizer = self._state.optimizers[owner]
        if key == "lr":
            self._set_base_rate(optimizer, index, float(text), float(edit["before"]))
        else:
            optimizer.param_groups[index][key] = _value_of(text)
        self.of_groups[owner][index][key] = text
        return optimizer

    def _set_base_rate(self, optimizer: Any, index: int, rate: float, before: float) -> None:
        group = optimizer.param_groups[index]
        if "base_lr" in group:  # The subscribers' factors are applied to it anew.
            group["base_lr"] = rate
        elif "initial_lr" not in group:
            _set_rate(group, "lr", rate)
        else:
            _set_rate(group, "lr", rate * (float(group["lr"]) / before) if before else rate)
            _set_rate(group, "initial_lr", rate)
            for each in self._schedulers.values():
                if each.optimizer is optimizer:
                    schedulers.set_base_rate(each, index, rate)


def _as_text(settings: Mapping[str, object]) -> dict[str, str]:
    return {key: repr(value) for key, value in settings.items()}


def _value_of(text: str) -> object:
    """A sweep's values are often NumPy's, whose repr is like `np.float64(0.1)`."""
    return ast.literal_eval(text.replace("np.float64", ""))


def _set_rate(group: dict[str, Any], key: str, rate: float) -> None:
    """A tensor is filled in place, so that a compiled step stays compiled."""
    group[key] = group[key].fill_(rate) if isinstance(group[key], Tensor) else rate


def _add_missing_rates(
    settings: list[dict[str, str]], first: float | None, latest: list[dict[str, Any]]
) -> None:
    """Release 0.1 noted only the first group's rate. If that still holds, so do the others'."""
    for index, (given, group) in enumerate(zip(settings, latest, strict=False)):
        if "lr" not in given and group.get("lr") is not None:
            if not index and first is not None:
                given["lr"] = repr(first)
            elif base_rate(latest[0]) == first:
                given["lr"] = repr(base_rate(group))
