"""Which parameters are trained, where the run itself changes that. For the training thread."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.schema import ParamChangesState


class ExtraParameters:
    """Parameters that an optimizer trains but no module in `state` holds, like a temperature."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters

    def state_dict(self) -> dict[str, Tensor]:
        return {str(index): each.detach() for index, each in enumerate(self.parameters)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for parameter, saved in zip(self.parameters, state.values(), strict=True):
                parameter.copy_(saved)


class ParamChanges:
    """Notes parameters frozen or unfrozen, and groups added, since the job was built.

    A resumed script builds the job as it was at step 0, so these changes must be made again.
    Parameters are known by their place in the list.
    """

    def __init__(self, parameters: list[Tensor], optimizers: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._places = {id(each): place for place, each in enumerate(self._parameters)}
        self._optimizers = optimizers
        self._trained = [each.requires_grad for each in self._parameters]
        self._groups = {name: len(each.param_groups) for name, each in optimizers.items()}

    def state_dict(self) -> ParamChangesState:
        flags = enumerate(zip(self._parameters, self._trained, strict=True))
        return {
            "flags": {place: not was for place, (each, was) in flags if each.requires_grad != was},
            "groups": {
                name: {
                    index: [self._places.get(id(each)) for each in group["params"]]
                    for index, group in enumerate(optimizer.param_groups)
                    if index >= self._groups[name]
                }
                for name, optimizer in self._optimizers.items()
            },
        }

    def undo(self) -> None:
        """Make the job as it was built, so that an earlier checkpoint can be loaded."""
        for parameter, trained in zip(self._parameters, self._trained, strict=True):
            parameter.requires_grad, parameter.grad = trained, None
        for name, optimizer in self._optimizers.items():
            del optimizer.param_groups[self._groups[name] :]

    def renumbered(self, state: ParamChangesState, then: list[Tensor]) -> ParamChangesState:
        """Saved changes, for a job that has more parameters now than the list `then`."""
        now: dict[Any, int] = {old: self._places[id(each)] for old, each in enumerate(then)}
        return {
            "flags": {now[old]: flag for old, flag in state["flags"].items() if old in now},
            "groups": {
                name: {index: list(map(now.get, places)) for index, places in groups.items()}
                for name, groups in state["groups"].items()
            },
        }

    def missing_groups(self, state: ParamChangesState, name: str) -> list[list[Tensor]]:
        """The groups that the run added to an optimizer, and that it does not have now."""
        have, known = len(self._optimizers[name].param_groups), range(len(self._parameters))
        return [
            [self._parameters[place] for place in places if place is not None]
            for index, places in state["groups"].get(name, {}).items()
            if index >= have and all(place in known for place in places)
        ]

    def load_state_dict(self, state: ParamChangesState) -> None:
        for place, flag in state["flags"].items():
            if place < len(self._parameters):
                self._parameters[place].requires_grad = flag  # A lazy one has no methods yet.
                self._trained[place] = not flag
        for name, optimizer in self._optimizers.items():
            for parameters in self.missing_groups(state, name):
                optimizer.add_param_group({"params": parameters})
            self._groups[name] = min(state["groups"].get(name) or [self._groups[name]])
