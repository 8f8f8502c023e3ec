"""Records what an attempt is made with: its code, packages, seed and hardware."""

import contextlib
import hashlib
import os
import platform
import re
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainbus._common import aio
from trainbus._common.files import EDITS, atomic_write
from trainbus._common.masking import masked
from trainbus._common.text import printable
from trainbus.engine import RunStart, Traits
from trainbus.sinks.reports.differences import changes_between
from trainbus.sinks.reports.record import LiveRecord
from trainbus.sinks.support.console import say
from trainbus.sinks.support.timing import AttemptOpened

MAX_EDIT_BYTES, MAX_FILES, MAX_HASHED_BYTES = 256_000, 200, 4_000_000
GIT_SECONDS = 10.0
_SITES = (*site.getsitepackages(), site.getusersitepackages())
_NOT_THE_USERS = (*_SITES, sysconfig.get_path("stdlib"))


class Provenance:
    """Nothing waits for it but the run's end. What cannot be found out is left out."""

    traits = Traits(expendable=True, fork_safe=True)

    def __init__(self, run_folder: Path, record: LiveRecord) -> None:
        self._folder, self._record = run_folder, record

    def on_run_start(self, event: RunStart) -> None:
        """The seed is read before any step or handler can set another."""
        self._seed, self._device = torch.initial_seed(), event.device

    async def on_attempt_opened(self, event: AttemptOpened) -> None:
        made = {"seed": self._seed, "hardware": _hardware(self._device), "packages": _packages()}
        with contextlib.suppress(OSError):
            made |= await aio.once(self._code)
        with contextlib.suppress(OSError):  # The next note of the time writes it.
            await aio.once(self._record.add, {"made_with": made})
        before = next((x["made_with"] for x in reversed(event.earlier) if "made_with" in x), None)
        if before and (changes := changes_between(before, made)):
            say(printable(f"Since the last attempt: {'; '.join(changes)}."))

    def _code(self) -> dict[str, Any]:
        """The script's commit and edited files. Outside a repository, only the script's hash."""
        main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        script = Path(main).resolve() if main and not main.startswith(_NOT_THE_USERS) else None
        found = _git(
            script.parent if script else Path.cwd(), "rev-parse", "--show-toplevel", "HEAD"
        )
        top, _, commit = os.fsdecode(found).strip().rpartition("\n")
        if not re.fullmatch(r"[0-9a-f]{40,}", commit):
            return {"files": {script.name: _hash_of(script)} if script else {}}
        root, diff = Path(top), ("diff", "--no-ext-diff", "--no-textconv", "--no-color")
        edited = _names(_git(root, *diff, "--name-only", "-z", "HEAD"))
        imported = [str(each) for each in _imported_files() if each.is_relative_to(root)]
        others = "ls-files", "-z", "--others", "--exclude-standard", "--"
        new = _names(_git(root, *others, *imported)) if imported else []
        patch = _git(root, *diff, "HEAD") if edited else b""
        for name in new:
            if len(patch) <= MAX_EDIT_BYTES:
                patch += _git(root, *diff, "--no-index", "--", os.devnull, name)
        code = {"commit": commit, "files": {name: _hash_of(root / name) for name in edited + new}}
        return code | ({"edits": self._keep(patch)} if patch else {})

    def _keep(self, patch: bytes) -> str:
        """Write the edits, with the secrets in their new lines masked. Returns the file's name."""
        lines = patch[:MAX_EDIT_BYTES].decode(errors="surrogateescape").split("\n")
        text = "\n".join(masked(line) if line.startswith("+") else line for line in lines)
        text += "\nThe edits are cut off here.\n" * (len(patch) > MAX_EDIT_BYTES)
        name = f"{EDITS}/{hashlib.sha256(patch).hexdigest()[:12]}.patch"
        if not (self._folder / name).exists():
            atomic_write(self._folder / name, text.encode(errors="surrogateescape"))
        return name


def _git(folder: Path, *arguments: str) -> bytes:
    """What git prints, if anything. A loader worker forked meanwhile would hold a pipe open."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), tempfile.TemporaryFile() as file:
        null = subprocess.DEVNULL
        subprocess.run(command, stdin=null, stdout=file, stderr=null, timeout=GIT_SECONDS)
        file.seek(0)
        return file.read(MAX_EDIT_BYTES + 1)
    return b""


def _names(listing: bytes) -> list[str]:
    return os.fsdecode(listing).split("\0")[:-1][:MAX_FILES]


def _hash_of(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.sha256(file.read(MAX_HASHED_BYTES)).hexdigest()[:12]
    return "missing"


def _top_modules() -> Iterator[tuple[str, dict[str, Any]]]:
    """With their namespaces, since asking a lazy module for an attribute may import more."""
    for name, module in sys.modules.copy().items():
        if "." not in name:
            yield name, getattr(module, "__dict__", {})


def _is_users(namespace: dict[str, Any]) -> bool:
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    return isinstance(path, str) and not path.startswith(_NOT_THE_USERS)


def _imported_files() -> list[Path]:
    own = {name for name, namespace in _top_modules() if _is_users(namespace)} - {"trainbus"}
    modules = (x for name, x in sys.modules.copy().items() if name.partition(".")[0] in own)
    files = (getattr(each, "__dict__", {}).get("__file__") for each in modules)
    return sorted({Path(each).resolve() for each in files if isinstance(each, str)})


def _packages() -> dict[str, str]:
    """The versions of what has been imported. `importlib.metadata` would take a second."""
    names = (name for each in _SITES if os.path.isdir(each) for name in os.listdir(each))
    stems = (name.removesuffix(".dist-info") for name in names if name.endswith(".dist-info"))
    installed = dict(stem.lower().partition("-")[::2] for stem in stems)
    found = {"python": platform.python_version()}
    for name, namespace in sorted(_top_modules(), key=lambda each: each[0]):
        version = installed.get(name.lower()) or namespace.get("__version__")
        if isinstance(version, str) and name not in sys.stdlib_module_names and name[0] != "_":
            found[name] = str(version)
    return found


def _hardware(device: str) -> dict[str, object]:
    processor = None
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        processor = re.search(r"model name\s*: (.*)", file.read(4096))
    return {
        "processor": processor[1] if processor else platform.machine(),
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "ranks": dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1,
    }
