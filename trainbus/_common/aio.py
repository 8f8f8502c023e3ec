"""The writers' file I/O, and the one policy for temporary I/O errors.

Each call runs on the default executor of the writer's event loop, so a cancelled handler stops at
its next call or retry. A call that has begun runs to its end, even if its task is cancelled.
"""

import asyncio
import errno
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import aiofiles.os

from trainbus._common import files
from trainbus._common.text import printable

T = TypeVar("T")

RETRY_SECONDS = 20.0
"""How long a call is repeated, from its first failure."""

_PASSING = {
    getattr(errno, name)
    for names in (
        ("ENOSPC", "EDQUOT", "EFBIG"),  # No room.
        ("EIO", "EBUSY", "EAGAIN", "EINTR", "EMFILE", "ENFILE", "ENOMEM", "ENOBUFS"),
        ("ESTALE", "ETIMEDOUT", "EREMOTEIO", "ECOMM", "ESHUTDOWN", "ENOTCONN"),  # A network mount.
        ("ECONNRESET", "ECONNABORTED", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    )
    for name in names
    if hasattr(errno, name)
}
_GAVE_UP = "trainbus tried again until its time for retries was over."


def may_pass(error: OSError) -> bool:
    """Whether an error may be temporary, so that a retry could work."""
    return error.errno in _PASSING or type(error) is ConnectionError


class _Retries:
    """The waits between the tries of one call. They double, and draw no random number."""

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._wait = 0.025

    def wait_after(self, error: OSError) -> float:
        """The seconds until the next try. Raises `error` if there is to be none."""
        if not may_pass(error) or _GAVE_UP in getattr(error, "__notes__", ()):
            raise error
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + RETRY_SECONDS
            logging.getLogger("trainbus").warning(
                "%s. Trying again for %g seconds.", printable(error), RETRY_SECONDS
            )
        if now >= self._deadline:
            error.add_note(_GAVE_UP)  # So that a retry around this one does not start over.
            raise error
        self._wait = min(2 * self._wait, 1.0)
        return min(self._wait, self._deadline - now)


async def run(function: Callable[..., T], *args: object) -> T:
    """Call a function that blocks on I/O, and retry it after a temporary error.

    It must be safe to repeat. A failed `fsync` may have dropped the data, so a repeat must write
    the data again, as `atomic_write` does.
    """
    retries = _Retries()
    while True:
        try:
            return await once(function, *args)
        except OSError as error:
            await asyncio.sleep(retries.wait_after(error))


def retry(function: Callable[..., T], *args: object) -> T:
    """The blocking form of `run`, for the calling thread."""
    retries = _Retries()
    while True:
        try:
            return function(*args)
        except OSError as error:
            time.sleep(retries.wait_after(error))


async def once(function: Callable[..., T], *args: object) -> T:
    """`run` with no retry, for a call that cannot be repeated, such as a collective."""
    return await aiofiles.os.wrap(function)(*args)


async def atomic_write(path: Path, data: bytes) -> None:
    await run(files.atomic_write, path, data)
