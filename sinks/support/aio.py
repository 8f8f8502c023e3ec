"""File I/O for `async def` handlers. Every built-in writer does its I/O through this module.

Each call runs on the default executor of the writer's event loop, so a cancelled handler stops at
its next call. A call that has begun runs to its end, even if the task that awaits it is cancelled.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import aiofiles
import aiofiles.os
from aiofiles.threadpool.binary import AsyncFileIO

from sinks.support import files, platform

T = TypeVar("T")


async def run(function: Callable[..., T], *args: object) -> T:
    """Call a function that blocks on I/O, such as a checkpoint's commit or an upload."""
    return await aiofiles.os.wrap(function)(*args)


async def atomic_write(path: Path, data: bytes) -> None:
    await run(files.atomic_write, path, data)


async def fsync(path: Path) -> None:
    await run(platform.fsync, path)


async def open_to_append(path: Path) -> AsyncFileIO:
    """The file has no buffer, so whatever has been appended survives a `kill -9`."""
    return await aiofiles.open(path, "ab", buffering=0)


async def append(file: AsyncFileIO, data: bytes) -> None:
    while data:  # An unbuffered write may take only a part.
        data = data[await file.write(data) :]
