"""A copy of a run's files on any fsspec file system."""

import asyncio
import contextlib
import json
import os
import shutil
import time
from pathlib import Path, PurePosixPath
from typing import Any

from engine import Closed, RunEnd, RunStart
from sinks.checkpoints.store import checkpoint_of, is_checkpoint
from sinks.support import aio, checks
from sinks.support.console import logger
from sinks.support.files import PARTIAL, StrPath, atomic_path, resolve
from sinks.support.platform import file_lock

MANIFEST = "mirror.json"
POLL_SECONDS = 1.0
LOG_SECONDS = 60.0
LAST_TRIES = 3
BLOCK = 1 << 23

Listing = dict[str, list[int]]
"""For each file's relative path, its size and time of change."""


class Mirror:
    """Keeps a copy of the run's files on any fsspec file system. It needs the `mirror` extra.

    A new checkpoint goes up within about a second, after the logs that precede it. Other changes go
    up once a minute, and everything at the end. `mirror.json` is written last and lists what is
    whole. An outage is logged and retried, and fails nothing. Uploads run in the background, except
    for the last one, which holds `fit`.

    Args:
        url: Where the copy goes, such as `s3://bucket/run` or a path.
        **options: Passed to the fsspec file system.

    Example:
        >>> from sinks import Checkpoints, Mirror
        >>> trainer = trainer.attach(Checkpoints("checkpoints"), Mirror("backup"))
        >>> result = trainer.fit(train_loader, epochs=2)
    """

    def __init__(self, url: str, **options: Any) -> None:
        fsspec = checks.optional("fsspec", "mirror")
        if str(url).startswith("s3://"):
            checks.optional("s3fs", "s3")
            # botocore's retries draw their jitter from `random`, which belongs to training.
            once = {"retries": {"total_max_attempts": 1}}
            options["config_kwargs"] = once | options.get("config_kwargs", {})
        options["use_listings_cache"] = False
        self._fs, self._remote = fsspec.core.url_to_fs(str(url), **options)
        self._outputs: tuple[Path, ...] = ()
        self._sent: Listing | None = None
        self._resumed = self._active = self._down = False

    def restore(self, folder: StrPath) -> None:
        """Download the mirror into `folder`, unless that has checkpoints of its own.

        If the mirror cannot be reached this raises, rather than let a run start afresh.

        Args:
            folder: The local folder of the run.
        """
        folder = resolve(folder)
        with file_lock(folder / ".restore.lock", 24 * 3600):  # Every rank may ask at once.
            unfinished = folder / ".restoring"
            if not unfinished.exists() and any(map(is_checkpoint, folder.rglob("*.pt"))):
                return
            names = self._manifest()
            unfinished.touch()
            for name in names:
                if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                    raise ValueError(
                        f"The mirror lists {name!r}, which is outside the run's folder"
                    )
                with atomic_path(folder / name) as partial:
                    self._fs.get_file(f"{self._remote}/{name}", str(partial))
            unfinished.unlink()

    def _manifest(self) -> Listing:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads(self._fs.cat_file(f"{self._remote}/{MANIFEST}"))["files"])
        return {}

    def _connect(self) -> Listing:
        """What the mirror holds. The manifest is fetched once a run."""
        if self._sent is None:
            found = self._manifest()
            if not self._resumed and any(is_checkpoint(Path(name)) for name in found):
                raise FileExistsError(
                    f"The mirror {self._remote} holds another run. To continue it, use "
                    "RunFolder(folder, mirror=...) and resume=run.latest(). Or choose another URL."
                )
            self._sent = found
        return self._sent

    async def on_run_start(self, event: RunStart) -> None:
        if not event.outputs:
            raise ValueError(
                "There is nothing to mirror. Attach a RunFolder, Checkpoints or a log."
            )
        self._outputs, self._resumed, self._sent = event.outputs, event.resumed, None
        try:
            await aio.run(self._connect)
        except FileExistsError:
            raise
        except Exception as error:
            self._report(error)
        self._active, self._uploading = True, asyncio.Lock()
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        uploaded_at, delay = time.monotonic(), POLL_SECONDS
        while True:
            await asyncio.sleep(delay)
            async with self._uploading:
                due = self._down or time.monotonic() - uploaded_at > LOG_SECONDS
                if due or await aio.run(self._has_new_checkpoint):
                    worked = await aio.run(self._try_upload)
                    delay = POLL_SECONDS if worked else min(delay * 2, 30 * POLL_SECONDS)
                    uploaded_at = time.monotonic()

    def _has_new_checkpoint(self) -> bool:
        sent = self._sent or {}
        return any(is_checkpoint(Path(k)) and sent.get(k) != v for k, v in self._list().items())

    async def on_run_end(self, event: RunEnd) -> None:
        """Stop watching, but only between two uploads.

        Cancelling the task would not stop an upload that has begun on another thread. It would
        then race with the last upload, which `on_closed` makes.
        """
        async with self._uploading:
            self._watching.cancel()

    def on_closed(self, event: Closed) -> None:
        active, self._active = self._active, False
        if active and not any(self._try_upload(wait=n * POLL_SECONDS) for n in range(LAST_TRIES)):
            logger.warning(
                "The mirror %s is out of date. All files are still in %s, and resuming the run "
                "uploads them.",
                *(self._remote, self._root()),
            )

    def _try_upload(self, wait: float = 0.0) -> bool:
        time.sleep(wait)
        try:
            self._upload()
        except Exception as error:  # Each file system has errors of its own.
            self._report(error)
            return False
        if self._down:
            logger.warning("The mirror %s is up to date again.", self._remote)
        self._down = False
        return True

    def _report(self, error: Exception) -> None:
        if not self._down:
            logger.warning("The mirror %s failed, and will be tried again: %r", self._remote, error)
        self._down = True

    def _root(self) -> Path:
        return Path(os.path.commonpath([p.parent if p.is_file() else p for p in self._outputs]))

    def _list(self) -> Listing:
        """The committed files, with each checkpoint after the logs and after its own shards."""
        root, found = self._root(), {}
        for output in self._outputs:
            for path in [output] if output.is_file() else _walk(output):
                owner = checkpoint_of(path)
                with contextlib.suppress(FileNotFoundError):  # Pruned this moment.
                    if owner.exists() if owner else not path.name.startswith("."):
                        stat = path.stat()
                        found[path] = [stat.st_size, stat.st_mtime_ns]
        order = sorted(found, key=lambda path: (bool(checkpoint_of(path)), is_checkpoint(path)))
        return {path.relative_to(root).as_posix(): found[path] for path in order}

    def _upload(self) -> None:
        """Send the changed files, then the manifest, and only then delete retired checkpoints.

        In that order, the manifest never lists a file that is missing or incomplete.
        """
        sent, root = self._connect(), self._root()
        whole: Listing = {}
        listing, pruned = self._list(), False
        for name, stamp in listing.items():
            try:
                if sent.get(name) != stamp:
                    self._put(root / name, name)
                whole[name] = stamp
            except FileNotFoundError:
                if (root / name).exists():
                    raise
                pruned = True
        if pruned:  # A checkpoint that is not in this listing replaced it. Keep the old ones up.
            whole = {**sent, **whole}
        if whole != sent:
            target = f"{self._remote}/{MANIFEST}"
            self._fs.pipe_file(target + PARTIAL, json.dumps({"format": 1, "files": whole}).encode())
            self._fs.mv(target + PARTIAL, target)
            for name in sent.keys() - whole.keys():
                if checkpoint_of(Path(name)) and self._fs.exists(f"{self._remote}/{name}"):
                    self._fs.rm_file(f"{self._remote}/{name}")
            self._sent = whole

    def _put(self, path: Path, name: str) -> None:
        target = f"{self._remote}/{name}"
        self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        # Once open, a file can be read to its end even if it is pruned meanwhile.
        with path.open("rb") as source, self._fs.open(target + PARTIAL, "wb") as sink:
            shutil.copyfileobj(source, sink, BLOCK)
        self._fs.mv(target + PARTIAL, target)


def _walk(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in sorted(names)]
