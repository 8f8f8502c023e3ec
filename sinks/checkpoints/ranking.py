"""What to keep: the best few steps by each monitor."""

from collections.abc import Collection

from trainbus._checkpoint.schema import Places
from trainbus.sinks.control.monitor import Monitor


def offer(places: Places, monitor: Monitor, step: int, value: float, size: int) -> bool:
    """Add a score to the ranking if it is among the best `size`. Returns whether it was added."""
    others = [entry for entry in places.get(monitor.name, ()) if entry[0] != step]
    for index, (_, rival) in enumerate([*others, (0, monitor.worst)][:size]):
        if monitor.better(value, rival):
            places[monitor.name] = [*others[:index], (step, value), *others[index:]][:size]
            return True
    return False


def among(places: Places, steps: Collection[int]) -> Places:
    """The ranking, with only the entries of these steps."""
    return {name: [e for e in entries if e[0] in steps] for name, entries in places.items()}


def ranked_steps(places: Places) -> set[int]:
    return {step for entries in places.values() for step, _ in entries}
