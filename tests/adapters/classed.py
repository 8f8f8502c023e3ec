"""The names that the manual's tables were written for. Their patterns would match new ones too."""

import json
import re
from pathlib import Path

from tests.support import ROOT


def unclassed(names, page):
    """To class a new one, read what the library does with it, then add it to classed.json."""
    known = json.loads(Path(__file__).with_suffix(".json").read_text())[page].split()
    named = set(re.findall(r"`([\w…]+)`", (ROOT / f"docs/{page}.md").read_text()))
    pattern = "|".join(each.replace("…", r"\w+") for each in named)
    return {name for name in names if name not in known or not re.fullmatch(pattern, name)}
