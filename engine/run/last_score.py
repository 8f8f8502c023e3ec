"""Keeps the score of a run's last step from changing the course of a run that is continued.

An unbroken run with a higher limit would not have validated at that step. So the handlers get the
score, but the checkpoint holds their state from before they got it.
"""

from collections.abc import Callable
from typing import Any

from trainbus._checkpoint.schema import saved_groups
from trainbus.engine.bus.signals import Bus
from trainbus.engine.state.copying import Copy
from trainbus.engine.state.registry import State
from trainbus.engine.state.subscriber_states import stateful_subscribers


def as_before_the_score(state: State, bus: Bus) -> Callable[[dict[str, Any]], None]:
    """Copy the state that handlers steer by. Returns a function that puts it into a checkpoint.

    Subscribers that write files or only show things are left out, so logs and bests keep the score.
    """
    entries = Copy().take(state.state_dict(state.other_names()), "state")
    groups = {
        name: [
            Copy().take({k: v for k, v in x.items() if k != "params"}) for x in each.param_groups
        ]
        for name, each in state.optimizers.items()
    }
    deciders = {
        label: Copy().take(each.target.state_dict(), label)
        for label, each in stateful_subscribers(bus).items()
        if not (each.writes_files or each.offers.traits.expendable)
        if bus.decides(each)
    }

    def put_into(contents: dict[str, Any]) -> None:
        contents["state"].update(entries)
        contents["subscribers"].update(deciders)
        for name, settings in groups.items():
            for group, own in zip(saved_groups(contents["state"][name]), settings, strict=False):
                group.update({key: own[key] for key in own.keys() & group.keys()})

    return put_into
