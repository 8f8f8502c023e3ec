"""Gives a forked process the signal handlers that the script had before the run.

With the run's handlers it would survive the SIGTERM that ends a `multiprocessing.Pool`'s workers.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import Any

_ours: object = None
_earlier: Mapping[signal.Signals, Any] = {}
_forking = threading.local()


def undo_in_children(ours: object, earlier: Mapping[signal.Signals, Any]) -> None:
    """A child gets these handlers in place of `ours`, for as long as `earlier` holds them."""
    global _ours, _earlier
    _ours, _earlier = ours, earlier


def _block() -> None:
    """Block signals during a fork, or Python would drop one that reaches the child too early."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_earlier))


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore() -> None:
    """Restore the script's handlers in a child, unless the child is a loader's worker."""
    modules = (x.f_globals.get("__name__", "") for x, _ in traceback.walk_stack(sys._getframe()))
    caller = next((x for x in modules if not x.startswith((__name__, "multiprocessing"))), "")
    for number, handler in _earlier.items() if caller != "torch.utils.data.dataloader" else ():
        if signal.getsignal(number) == _ours:
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore)
