"""What `run.json` must hold, so that its readers need no checks of their own.

A dict lists keys, and one that ends in "?" may be missing. `{str: shape}` has any keys. A list of
one shape has any length, and a longer list has that very length. A tuple offers a choice.
"""

from typing import Any

_NUMBER = int, float
_METRIC = *_NUMBER, "nan", "inf", "-inf"
_WAITS = {str: _NUMBER}
_STALL = {"since": _NUMBER, "waiting_for": str, "until?": _NUMBER}
_DIFFERENCE = {"step": int, "metric": str, "before": object, "now": object, "cause": str}
_VERDICT = {"steps": int, "complete": bool, "difference": (None, _DIFFERENCE)}
_CODE = {"commit?": str, "files?": {str: str}, "edits?": str}
_TIME = {
    **dict.fromkeys(("start_up", "began", "seconds"), _NUMBER),
    "clock": [[_NUMBER] * 2],
    "saves": [[_NUMBER] * 3],
    "waits": _WAITS,
    "loading": str,
    "silence?": [str, _NUMBER],
}
_END = {"step": int, "epoch": int, "reason": str, "final": bool, "failed": bool, "waits": _WAITS}
_CHANGE = {"step": int, "kind": str, "text": str, "details": {"first?": object}}
_ATTEMPT = {
    "started": str,
    "step": int,
    "command": str,
    "versions": dict,
    "config": dict,
    "time": _TIME,
    "total_steps?": (None, int),
    "steps_per_epoch?": (None, int),
    "end?": {**_END, "traceback?": str, "best?": {str: [_METRIC, int]}},
    "stall?": (None, _STALL),
    "stalls?": [_STALL],
    "verified?": {**_VERDICT, "tolerance?": _NUMBER},
    "made_with?": {**_CODE, "seed": int, "hardware": dict, "packages": {str: str}},
}
RECORD_SHAPE = {
    "best": [{"name": str, "mode": ("min", "max"), "min_delta?": _NUMBER, "ties?": str}],
    "attempts": [_ATTEMPT],
    "parent?": {"step": int},
    "scores?": {str: _METRIC},
    "changes?": [{**_CHANGE, "time?": _NUMBER}],
}


def misfit(value: Any, shape: Any, where: str = "") -> str | None:
    """The place of the first part of `value` that is missing or has another type, if any does."""
    if isinstance(shape, tuple):
        return where if all(misfit(value, each, where) for each in shape) else None
    if isinstance(shape, dict) and isinstance(value, dict):
        wanted = dict.fromkeys(value, shape[str]) if str in shape else shape
        present = {k.rstrip("?"): v for k, v in wanted.items() if k[-1:] != "?" or k[:-1] in value}
        parts = [(value.get(key, ...), each, f"{where}/{key}") for key, each in present.items()]
    elif isinstance(shape, list) and isinstance(value, list) and len(shape) in (1, len(value)):
        parts = [(each, shape[n % len(shape)], f"{where}/{n}") for n, each in enumerate(value)]
    else:
        fits = isinstance(value, shape) if isinstance(shape, type) else value == shape
        return None if fits and value is not ... else where
    return next(filter(None, (misfit(*part) for part in parts)), None)
