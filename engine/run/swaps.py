"""Resuming with another optimizer, or with other parameter groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trainbus._checkpoint import schema
from trainbus._checkpoint.schema import Contents
from trainbus.engine.rates.learning_rates import LearningRates
from trainbus.engine.rates.settings import Settings
from trainbus.engine.state import optimizers
from trainbus.engine.state.copying import Copy
from trainbus.engine.state.registry import State


@dataclass
class OptimizerSwaps:
    """Rewrites a checkpoint as if the script's optimizers had saved it."""

    state: State
    rates: LearningRates
    settings: Settings
    holders: Mapping[str, Any]
    """The entries of `state` and the subscribers, by name."""

    def applied_to(
        self, saved: Contents, added: Mapping[str, list[list[Tensor]]]
    ) -> tuple[Contents, list[str]]:
        """Return the new checkpoint, and the swaps in words. The run added the `added` groups."""
        names, words = self.state.parameter_names(added), []
        for name in (name for name in names if name in saved["state"]):
            optimizer, loop = self.state.optimizers[name], saved["loop"]
            there = loop["layout"]["parameters"].get(name)
            kind, old = type(optimizer).__name__, saved["state"][name]
            same_kind = loop["optimizers"].get(name, kind) == kind
            same_kind = same_kind and not optimizers.missing_settings(optimizer, old)
            fits = not optimizers.misfits(name, optimizer, old, names[name], there)
            if same_kind and fits and (not there or optimizers.order_of_groups(names[name], there)):
                continue
            saved = self._swapped(saved, name, there if same_kind else None)
            fate = "has other groups" if same_kind else f"is now {kind}, and starts afresh"
            words.append(f"{name} {fate}")
            words += [f"{x} starts afresh" for x in self.settings.holders_of_schedulers(optimizer)]
        return saved, words

    def _swapped(self, old: Contents, name: str, names: optimizers.Names | None) -> Contents:
        """Swap one optimizer. With the saved `names`, its parameters keep their state."""
        saved: Any = {**old, "state": dict(old["state"]), "subscribers": dict(old["subscribers"])}
        loop = saved["loop"] = _with_own_dicts(old["loop"])
        optimizer, here = self.state.optimizers[name], self.state.parameter_names()[name]
        new, before = _copy(optimizer.state_dict()), old["state"][name]
        if names and {*new, *before} == {"state", "param_groups"}:
            places, known = _places(before, names), before["state"]
            kept = ((now, places.get(each)) for each, now in _places(new, here).items())
            new["state"] = {now: known[then] for now, then in kept if then in known}
        saved["state"][name] = new
        loop["layout"]["parameters"][name] = here
        loop["settings"].pop(name, None)
        loop["tuning"]["groups"][name] = {}
        loop["setup"][schema.STARTING_RATE][name] = self.rates.initial()[name]
        for holder in self.settings.holders_of_schedulers(optimizer):
            place = saved["state" if holder in self.state.parts else "subscribers"]
            place[holder] = _copy(self.holders[holder].state_dict())
            loop["schedulers"].pop(holder, None)
        swapped: Contents = saved
        return swapped


def _places(state: Mapping[str, Any], names: optimizers.Names) -> dict[str, int]:
    """The key of each parameter in an optimizer's state dict."""
    keys = (key for group in state["param_groups"] for key in group["params"])
    return dict(zip((each for group in names for each in group), keys, strict=True))


def _with_own_dicts(value: Any) -> Any:
    return {k: _with_own_dicts(v) for k, v in value.items()} if type(value) is dict else value


def _copy(state: object) -> Any:
    return schema.decode_arrays(Copy().take(state, "state"))
