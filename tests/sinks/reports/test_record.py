import copy
import json
import shutil

from tests.support import ROOT
from trainbus.sinks.reports import page_data
from trainbus.sinks.reports.comparison import Comparison, as_text
from trainbus.sinks.reports.record import DamagedRecord
from trainbus.sinks.reports.summary import overview, summarise


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in list(keys)[:1] if path[-1:] == ("waits",) else keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def test_a_record_with_any_one_edit_is_read_or_called_damaged(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/release-0.3/histories/healed", tmp_path / "a")
    record, outcomes = json.loads((folder / "run.json").read_text()), set()
    record |= {"scores": {"test/acc": 1.0}, "parent": {"step": 1}}
    stall = {"since": 1.0, "waiting_for": "data"}
    verified = {"steps": 1, "complete": True, "difference": None}
    record["attempts"][0] |= {"stall": stall, "stalls": [dict(stall)], "verified": verified}
    for *above, key in places(record):
        for new in (..., None, "x", 1, [], {}):
            inner = edited = copy.deepcopy(record)
            for each in above:
                inner = inner[each]
            inner.pop(key) if new is ... else inner.__setitem__(key, new)
            (folder / "run.json").write_text(json.dumps(edited))
            try:
                run = summarise(folder)
            except DamagedRecord:
                outcomes.add("damaged")
                continue
            (table := Comparison()).add("a", run)
            assert overview(run, run.speed) and as_text(table.rows())
            assert page_data.entry_of(run) and page_data.details_of(run)
            outcomes.add("read")
    assert outcomes == {"read", "damaged"}
