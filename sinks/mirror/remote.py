"""The files at a URL. Names are taken literally, and a file appears whole or not at all."""

import contextlib
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from trainbus._common import current_run
from trainbus._common.files import PARTIAL
from trainbus._common.masking import masked, without
from trainbus._common.platform import fsync
from trainbus._common.threads import in_background
from trainbus.sinks.support import jitter, packages
from trainbus.sinks.support.console import logger

T = TypeVar("T")
BLOCK = 1 << 23
ANNOUNCE_SECONDS = 5.0


class Remote:
    """A remote file system. It connects when first needed, and again after an error."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._fsspec = packages.optional("fsspec", "mirror")
        if url.startswith(("s3://", "s3a://")):
            packages.optional("s3fs", "s3")
            # The mirror's own retry would start the file anew.
            few = {"retries": {"total_max_attempts": 3}}
            options["config_kwargs"] = few | options.get("config_kwargs", {})
        self._url, self._options = url, options
        self._secrets: set[str] = set()
        self._label = re.sub(r"(?<=://)[^/]*@", "", masked([url, options], self._secrets)[0])
        self._fs: Any = None
        self._base: str | None = None
        self._heard_at = 0.0
        try:
            with self._connected():
                pass
        except (ImportError, ValueError, TypeError):  # The URL or an option is wrong.
            raise
        except Exception as error:
            logger.debug("The mirror %s does not answer yet: %s", self, self.describe(error))

    def __str__(self) -> str:
        return self._label

    def describe(self, error: BaseException) -> str:
        """An error's words, without the secrets of the URL and the options."""
        return without(self._secrets, f"{type(error).__name__}: {error}")

    def _connect(self) -> None:
        from fsspec.implementations.cached import CachingFileSystem
        from fsspec.implementations.dirfs import DirFileSystem

        for protocol in re.findall(r"(?:^|::)(\w+)://", self._url):
            jitter.install_switches(self._fsspec.get_filesystem_class(protocol))
        fs, base = self._fsspec.core.url_to_fs(self._url, **self._options)
        # A cache would hide what another machine has written.
        while isinstance(fs, CachingFileSystem | DirFileSystem):
            base = fs._join(base) if isinstance(fs, DirFileSystem) else base
            fs = fs.fs
        if self._base is None:  # Only once, so that a chdir cannot move a relative path.
            self._base = base.rstrip("/")
        self._fs = fs

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        with jitter.private_draws():
            if self._fs is None:
                self._connect()
            fs = self._fs
            jitter.install_switches(type(fs))
            fs.invalidate_cache()
            try:
                yield fs
            except FileNotFoundError:
                raise
            except Exception:
                fs.clear_instance_cache()
                self._fs = None
                raise
            self._heard_at = time.monotonic()

    def _path(self, name: str) -> str:
        return f"{self._base}/{name}" if name else self._base or "/"

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._connected() as fs:
            return bytes(fs.cat_file(self._path(name)))
        return None

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._connected() as fs, fs.open(self._path(name)) as source, path.open("wb") as sink:
            shutil.copyfileobj(source, sink, BLOCK)

    def sizes(self, folder: str = "", skip: str = "") -> dict[str, int]:
        """Every file, but for those in the folder `skip`. fsspec's `find` would hide errors."""
        entries, found = [], dict[str, int]()
        with contextlib.suppress(FileNotFoundError), self._connected() as fs:
            entries = fs.ls(self._path(folder), detail=True)
        for entry in entries:
            path = entry["name"].rstrip("/")
            name = f"{folder}/{path.rpartition('/')[2]}".lstrip("/")
            if name == skip or path.strip("/") == self._path(folder).strip("/"):
                continue
            is_folder = entry["type"] == "directory"
            found |= self.sizes(name, skip) if is_folder else {name: entry["size"]}
        return found

    def write(
        self, name: str, source: BinaryIO, size: int, check: Callable[[], object] = bool
    ) -> None:
        """Send `size` bytes at most. If `check` raises at the end, the old file stays."""
        with self._connected() as fs:
            target = self._path(name)
            # An object store commits a file when it is closed. Others need a temporary name.
            hidden = f".{name.rpartition('/')[2]}.{secrets.token_hex(4)}{PARTIAL}"
            path = target if fs.async_impl else self._path(hidden)
            _make_folder_of(target, fs)
            sink = fs.open(path, "wb")
            try:
                while size > 0 and (block := source.read(min(size, BLOCK))):
                    sink.write(block)
                    size, self._heard_at = size - len(block), time.monotonic()
                check()
                sink.close()
                if is_local := getattr(fs, "local_file", False):
                    fsync(Path(path))
                if path != target:
                    self._rename(fs, path, target)
                if is_local:
                    fsync(Path(target).parent)
            except BaseException:
                with contextlib.suppress(Exception):
                    if path == target:
                        sink.closed = True  # Or else it would be committed when it is collected.
                        sink.discard()
                    else:
                        sink.close()
                        fs.rm_file(path)
                raise

    def _rename(self, fs: Any, path: str, target: str) -> None:
        if type(fs).mv is self._fsspec.AbstractFileSystem.mv:  # That one takes names as patterns.
            fs.cp_file(path, target)
            fs.rm_file(path)
        else:
            fs.mv(path, target)

    def copy(self, name: str, new_name: str) -> None:
        """Copy a file within the mirror. A missing file is skipped."""
        with self._connected() as fs:
            path, target = self._path(name), self._path(new_name)
            try:
                size = fs.size(path)
            except FileNotFoundError:
                return
            _make_folder_of(target, fs)
            try:
                fs.cp_file(path, target)
            except NotImplementedError:
                with fs.open(path) as source:
                    self.write(new_name, source, size)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._connected() as fs:
            fs.rm_file(self._path(name))

    def wait_for(self, call: Callable[[], T], patience: float, announce: bool = True) -> T:
        """Announce a long wait, and give up after `patience` seconds in which nothing has moved."""
        self._heard_at = time.monotonic()
        announce_at = self._heard_at + ANNOUNCE_SECONDS
        result = in_background(call, "trainbus Mirror")
        heard_at = self._heard_at
        while not futures.wait([result], 0.25).done:
            if heard_at != (heard_at := self._heard_at):
                current_run.note_progress()
            if time.monotonic() - self._heard_at > patience:
                raise TimeoutError(f"The mirror {self} has not answered for {patience:g} seconds")
            if announce and time.monotonic() > announce_at:
                logger.warning("Still waiting for the mirror %s. Press Ctrl-C to give up.", self)
                announce_at += 12 * ANNOUNCE_SECONDS
        return result.result()


def _make_folder_of(path: str, fs: Any) -> None:
    """Create a file's folder, except on an object store, which would try to create the bucket."""
    if not fs.async_impl:
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
