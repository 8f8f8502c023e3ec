"""What the library's own handlers may ask of the run on their thread, beyond its events."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class _Run(threading.local):
    last_calls: list[Callable[[], object]] | None = None
    beat: Callable[[], None] | None = None


_run = _Run()


@contextlib.contextmanager
def running(beat: Callable[[], None], on_error: Callable[[BaseException], None]) -> Iterator[None]:
    """Entered by the engine on the training thread, from before `RunStart` to after `Closed`."""
    outer, calls = (_run.last_calls, _run.beat), list[Callable[[], object]]()
    _run.last_calls, _run.beat = calls, beat
    try:
        yield
    finally:
        _run.last_calls, _run.beat = outer
        for call in reversed(calls):
            try:
                call()
            except BaseException as error:
                on_error(error)


def after_closed(call: Callable[[], object]) -> bool:
    """Make a call after every `Closed` handler, whatever the attach order. The newest goes first.

    Outside a run it does nothing, and returns False.
    """
    if _run.last_calls is not None:
        _run.last_calls.append(call)
    return _run.last_calls is not None


def note_progress() -> None:
    """Tell a `Watchdog` that a long `def` handler is advancing."""
    if _run.beat:
        _run.beat()
