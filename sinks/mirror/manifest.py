"""What a mirror holds, and whose it is: `mirror.json`, or else what the files themselves show."""

import contextlib
import hashlib
import io
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from trainbus._common.files import RECORD
from trainbus._common.masking import masked, masked_command
from trainbus.sinks.checkpoints.store import WHOLE, checkpoint_of, is_checkpoint
from trainbus.sinks.mirror.remote import Remote

FORMAT = 1
MANIFEST, IDENTITY = "mirror.json", ".run-id"
OUTSIDE, SET_ASIDE = ".outside", "set-aside"

_OF_RELEASE_0_1 = {"format": 1, "run": "", "rewound": 0, "writer": "", "rooted": False}
"""Defaults for a manifest of release 0.1, which had only `files`. `read` derives the run's id."""

Listing = dict[str, list[int]]
"""For each file's relative path, its size and time of change."""


def owner_of(name: str) -> str | None:
    """The name of the checkpoint that a file is, or holds shards of."""
    return owner.as_posix() if (owner := checkpoint_of(Path(name))) else None


def step_of(name: str) -> int:
    """The step of a checkpoint's file, or -1 for any other."""
    return int(owner.stem.partition("-")[2]) if (owner := checkpoint_of(Path(name))) else -1


def resumable(names: Iterable[str]) -> list[str]:
    """The checkpoints with the whole state, oldest first."""
    paths = {name: Path(name) for name in names if not name.startswith(f"{OUTSIDE}/")}
    found = [n for n, path in paths.items() if is_checkpoint(path) and path.name.startswith(WHOLE)]
    return sorted(found, key=step_of)


def newest_step(names: Iterable[str]) -> int:
    return max(map(step_of, resumable(names)), default=-1)


def derived_id(record: bytes | None) -> str:
    """Stands in for the id of a run that has none: a digest of its first start in `run.json`."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        first = json.loads(record or b"")["attempts"][0]
        start = json.dumps(
            [first["started"], masked_command(first["command"]), masked(first["config"])]
        )
        return hashlib.sha256(start.encode()).hexdigest()[:32]
    return "unknown"


@dataclass
class Manifest:
    files: Listing = field(default_factory=dict)
    run: str = ""
    rewound: int = 0
    """When the run was last taken back to an earlier checkpoint, in nanoseconds."""
    writer: str = ""
    """The `fit` that uploads. Empty if that is not known, as when the manifest was rebuilt."""
    rooted: bool = False
    """Whether the names start at the run's folder, rather than at the outputs' common parent."""

    @classmethod
    def read(cls, remote: Remote) -> "Manifest":
        found = cls._parse(remote.read(MANIFEST))
        if found is None:
            found = cls._parse(remote.read(IDENTITY)) or cls()
            sizes, found.writer = remote.sizes(skip=SET_ASIDE), ""
            names = [n for n in sizes if owner_of(n) or not Path(n).name.startswith(".")]
            if found.run or resumable(names):  # Anything else at this URL is not a mirror's.
                found.files = {name: [sizes[name], 0] for name in names if name != MANIFEST}
        for name in found.files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ValueError(f"The mirror lists {name!r}, which is outside the run's folder")
        if not found.run and (names := resumable(found.files)):
            record = PurePosixPath(names[-1]).parent.parent / RECORD
            found.run = derived_id(remote.read(str(record)))
        return found

    @classmethod
    def _parse(cls, data: bytes | None) -> "Manifest | None":
        try:
            stored = _OF_RELEASE_0_1 | json.loads(data or b"")
            if (version := stored["format"]) <= FORMAT:
                return cls(
                    {name: [int(size), int(at)] for name, (size, at) in stored["files"].items()},
                    str(stored["run"]),
                    int(stored["rewound"]),
                    str(stored["writer"]),
                    bool(stored["rooted"]),
                )
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
        raise ValueError(f"The mirror has the newer format {version}. Upgrade trainbus.")

    def write(self, remote: Remote, name: str = MANIFEST) -> None:
        data = json.dumps({"format": FORMAT, **asdict(self)}).encode()
        remote.write(name, io.BytesIO(data), len(data))
