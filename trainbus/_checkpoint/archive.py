"""torch's zip files: writing one durably, reading it and checking it."""

import errno
import os
import shutil
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainbus._common import torch_archive
from trainbus._common.files import atomic_path
from trainbus._common.platform import is_utf8

T = TypeVar("T")


def write(path: Path, contents: Mapping[str, Any]) -> None:
    torch.serialization.set_crc32_options(True)
    with atomic_path(path) as partial:
        partial.touch()  # Names the cause, if the folder cannot be written at all.
        try:
            torch_archive.save(contents, partial)
        except RuntimeError as error:  # torch's words for a full disk do not name it.
            free = shutil.disk_usage(path.parent).free / 1e6
            words = f"Could not write {path}. Is the disk full? {free:,.0f} MB free."
            raise OSError(errno.EIO, f"{words} torch says: {error}") from error


def load(path: Path, mmap: bool = False) -> dict[str, Any]:
    contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    return contents


def peek(path: Path) -> dict[str, Any]:
    """The contents, without reading the tensors where that can be avoided."""
    try:
        return load(path, mmap=is_utf8(path))
    except RuntimeError:  # Some file systems cannot map a file into memory.
        return load(path)


def means_damage(error: Exception) -> bool:
    """Whether an error means a damaged file. Damage raises all kinds, so rule out the others."""
    return not (isinstance(error, MemoryError) or _is_io_error(error))


def read(reader: Callable[[Path], T], path: Path) -> T:
    """Call `reader`, and raise any I/O error as an `OSError`, even if zipfile or torch wraps it.

    They drop some I/O errors without a trace. So any other failure counts only if it comes again
    after a plain read of the whole file has worked.
    """
    outside, again = sys.exception(), False
    while True:
        try:
            return reader(path)
        except BaseException as error:  # torch's error for shards is no Exception.
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            if cause := _io_error_in(error, outside):
                raise cause from None
            if again:
                raise
        again = True
        with path.open("rb") as file:
            while file.read(1 << 22):
                pass


def _io_error_in(error: BaseException | None, outside: BaseException | None) -> OSError | None:
    """The I/O error that led to `error`. `outside` is what the caller was handling before."""
    while error is not None and error is not outside:
        if isinstance(error, OSError) and _is_io_error(error):
            return error
        if isinstance(error, RuntimeError):  # torch's C++ code gives only the system's words.
            for code in (errno.EIO, errno.ESTALE, errno.ENOMEM, errno.EMFILE):
                if os.strerror(code) in str(error):
                    return OSError(code, str(error))
        shards_errors = [each for each, _ in getattr(error, "failures", {}).values()]
        error = next(iter(shards_errors), error.__cause__ or error.__context__)
    return None


def _is_io_error(error: BaseException) -> bool:
    """Whether the disk failed. EINVAL does not count, since a damaged archive can cause it."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EOVERFLOW)


def check(path: Path) -> None:
    """Verify the CRC of each member of the zip archive. torch writes them, but checks none."""
    with zipfile.ZipFile(path) as archive:
        # torch would take a member flagged as a folder for empty, and leave its tensor unset.
        flagged = next((m.filename for m in archive.infolist() if m.external_attr), None)
        if bad := flagged or archive.testzip():
            raise ValueError(f"{bad} fails its checksum")
