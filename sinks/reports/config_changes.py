"""Puts a change of a run's `config` into its journal."""

import json
import pprint
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainbus._common import aio
from trainbus._common.text import flattened, to_json
from trainbus.engine import Change, RunStart
from trainbus.sinks.reports.record import attempts_that_trained, read_record
from trainbus.sinks.support import changes

NAMED_KEYS = 10


class ConfigChanges:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        self._folder, self._config = folder, config

    def on_run_start(self, event: RunStart) -> Change | None:
        """It runs before `run.json` gets the new attempt."""
        if not (event.resumed and event.writes) or event.rolled_back:
            return None
        try:
            record = aio.retry(read_record, changes.in_parent(event, self._folder) or self._folder)
        except (OSError, ValueError):
            return None
        made = attempts_that_trained(record)
        if not (made and (before := made[-1]["config"])):
            return None
        now = json.loads(to_json(self._config))
        old, new = _flat(before), _flat(now)
        edits = (x for entry in event.pending for x in entry.details.get("edits", ()))
        told = {_rounded(edit["now"]) for edit in edits}  # The journal has those already.
        words = [
            f"{key} goes from {pair[0]:.60} to {pair[1]:.60}"
            for key in {**old, **new}
            if (pair := (old.get(key, "nothing"), new.get(key, "nothing")))[0] != pair[1]
            if _rounded(pair[1]) not in told and " at 0x" not in pair[0]
        ]
        if not words:
            return None
        more = f"; and {len(words) - NAMED_KEYS} more" * (len(words) > NAMED_KEYS)
        return Change("config", f"config: {'; '.join(words[:NAMED_KEYS])}{more}", outside=True)


def _flat(config: Mapping[str, Any]) -> dict[str, str]:
    return {key: _as_text(value) for key, value in flattened(config) if value != {}}


def _as_text(value: object) -> str:
    return pprint.pformat(value, width=sys.maxsize)  # It sorts the keys of a dict in a list.


def _rounded(text: str) -> str:
    """A rate that was kept in a tensor has lost some digits."""
    try:
        return f"{float(text):.6g}"
    except ValueError:
        return text
