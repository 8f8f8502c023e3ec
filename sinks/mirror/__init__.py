"""A copy of a run's files on any fsspec file system: the subscriber, which says when to upload."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainbus._common.claims import FolderLost
from trainbus._common.files import StrPath, resolve
from trainbus.engine import Changed, Closed, Event, RunEnd, RunStart, SinkError, Traits, publish
from trainbus.sinks.mirror import download
from trainbus.sinks.mirror.remote import Remote
from trainbus.sinks.mirror.upload import AnotherRun, Uploader, Withheld
from trainbus.sinks.support.console import logger

POLL_SECONDS = 1.0
LOG_SECONDS = 60.0
LAST_TRIES = 3
PATIENCE_SECONDS = 300.0
"""How long an upload may stand still."""
BEHIND_ROUNDS = 3
"""After this many uploads in a row that a newer checkpoint has overtaken, the link is too slow."""


@dataclass(frozen=True)
class MirrorOpened(Event):
    """A `Mirror` publishes this as a run starts, so that `run.json` can wait for its upload."""

    listeners: list[Callable[[BaseException | None], None]]
    """A handler adds a function to this list. The mirror calls it with the last upload's error, or
    None. After None, the mirror uploads what the function wrote, and calls again if that fails.
    """


class Mirror:
    """Keeps a copy of the run's files on any fsspec file system. It needs the `mirror` extra.

    A new checkpoint is uploaded within about a second, after the logs that precede it, and so is a
    change of the rates. Other files are uploaded once a minute, and everything at the end. Only
    files that this run has superseded are deleted. An outage is logged and retried, and blocks no
    step. `fit` waits only for the last upload, and raises `SinkError` if that fails.

    Args:
        url: Where the copy goes, such as `s3://bucket/run` or a path.
        **options: Passed to the fsspec file system.

    Example:
        >>> from trainbus import Checkpoints, Mirror
        >>> trainer = trainer.attach(Checkpoints("checkpoints"), Mirror("backup"))
        >>> result = trainer.fit(train_loader, epochs=2)
    """

    traits = Traits(fork_safe=True)

    def __init__(self, url: str, **options: Any) -> None:
        self._remote = Remote(str(url), options)
        self.folder: Path | None = None
        """The local folder that the URL stands for. `restore` and `RunFolder` set it."""
        self._listeners: list[Callable[[BaseException | None], None]] = []
        self._has_news = False
        self._found_nothing = False
        self._uploader: Uploader | None = None
        self._uploading = threading.Lock()
        self._trouble: type[Exception] | None = None

    def restore(self, folder: StrPath) -> None:
        """Bring `folder` up to date if the mirror is ahead. Replaced local files are set aside.

        If the mirror cannot be reached, this warns. If the folder has no checkpoint either, it
        raises, so that the run does not start afresh by mistake.

        Args:
            folder: The local folder of the run.
        """
        self.folder = resolve(folder)
        self._found_nothing = download.restore(self._remote, self.folder)

    async def on_run_start(self, event: RunStart) -> None:
        if not event.outputs:
            raise ValueError(
                "There is nothing to mirror. Attach a RunFolder, Checkpoints or a log."
            )
        if event.rolled_back:
            await self.on_run_end(event)
        else:
            self._listeners = []
            await publish(MirrorOpened(event.step, event.epoch, self._listeners))
        uploader = Uploader(self._remote, event, self.folder, self._found_nothing)
        self._uploader, self._trouble, self._found_nothing = uploader, None, False
        try:
            await asyncio.to_thread(self._call, uploader.claim)
        except Exception as error:  # Each file system has errors of its own.
            if isinstance(error, AnotherRun) and not event.resumed:
                self._uploader = None
                raise FileExistsError(
                    f"The mirror {self._remote} holds another run. To continue it, use "
                    "RunFolder(folder, mirror=...) and resume=run.latest(). Or choose another URL."
                ) from None
            self._report(error)
        self._ending = asyncio.Event()
        self._watching = asyncio.create_task(self._watch(uploader))

    async def on_changed(self, event: Changed) -> None:
        """Upload soon after a change that steers the run, since a resume elsewhere needs it."""
        self._has_news |= event.kind in ("lr", "rollback", "settings", "reopen")

    async def _watch(self, uploader: Uploader) -> None:
        uploaded_at, delay, overtaken = time.monotonic(), POLL_SECONDS, 0
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), delay)
            if self._ending.is_set():
                return
            try:
                due = (
                    self._trouble or self._has_news or time.monotonic() - uploaded_at > LOG_SECONDS
                )
                if not (due or await asyncio.to_thread(uploader.has_new_checkpoint)):
                    continue
                began, self._has_news = time.monotonic(), False
                await asyncio.to_thread(self._upload, uploader)
                uploaded_at, delay = time.monotonic(), POLL_SECONDS
                slow = uploaded_at - began > POLL_SECONDS
                behind = slow and await asyncio.to_thread(uploader.has_new_checkpoint)
                if (overtaken := overtaken + 1 if behind else 0) == BEHIND_ROUNDS:
                    logger.warning(
                        "The mirror %s is falling behind: it has step %d, and the run has saved "
                        "step %d. Each upload takes the newest checkpoint, and skips others.",
                        *(self._remote, uploader.remote_step, uploader.local_step),
                    )
            except Exception as error:
                self._report(error)
                delay = min(delay * 2, 30 * POLL_SECONDS)

    async def on_run_end(self, event: RunEnd | RunStart) -> None:
        """Stop watching, but let an upload finish, or it would race with the last one."""
        self._ending.set()
        await self._watching

    def on_closed(self, event: Closed) -> None:
        uploader, self._uploader = self._uploader, None
        if uploader is None:
            return
        try:
            self._upload_last(uploader)
            for listener in self._listeners:
                listener(None)
            if self._listeners:
                self._upload_last(uploader)
        except BaseException as error:
            for listener in self._listeners:
                listener(error)
            raise

    def _upload_last(self, uploader: Uploader) -> None:
        cause = "an upload has not returned"
        for tries in range(LAST_TRIES):
            if self._uploading.locked():  # An upload is stuck, and has been given up.
                break
            time.sleep(tries * POLL_SECONDS)
            try:
                return self._upload(uploader, last=True)
            except FolderLost:
                raise
            except Exception as error:
                self._report(error)
                if isinstance(error, Withheld):
                    raise SinkError(f"The mirror {self._remote} {error}") from None
                cause = self._remote.describe(error)
        words = (
            f"The mirror {self._remote} is out of date ({cause}). All files are still on the local "
            "disk. Run the script again there, and it uploads them."
        )
        logger.warning("%s", words)  # After a signal, `fit` raises `SystemExit`, which is silent.
        raise SinkError(words)

    def _call(self, call: Callable[[], None], announce: bool = False) -> None:
        """Make a call, and give up if it stands still. No new call starts until it has returned."""
        if not self._uploading.acquire(blocking=False):
            raise TimeoutError("An earlier upload has not returned")

        def call_and_release() -> None:
            try:
                call()
            finally:
                self._uploading.release()

        self._remote.wait_for(call_and_release, PATIENCE_SECONDS, announce)

    def _upload(self, uploader: Uploader, last: bool = False) -> None:
        self._call(lambda: uploader.upload(everything=last), announce=last)
        if self._trouble:
            logger.warning("The mirror %s is up to date again.", self._remote)
        self._trouble = None

    def _report(self, error: Exception) -> None:
        """Warn once for each kind of trouble, until an upload succeeds."""
        kind = type(error) if isinstance(error, Withheld) else Exception
        if kind is not self._trouble and isinstance(error, Withheld):
            logger.warning("The mirror %s %s", self._remote, error)
        elif kind is not self._trouble:
            cause = self._remote.describe(error)
            logger.warning("The mirror %s failed, and will be tried again: %s", self._remote, cause)
        self._trouble = kind
