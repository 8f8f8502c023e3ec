"""The package's exceptions, and the failures of one run."""

import threading
import warnings


class SinkError(RuntimeError):
    """An `async def` handler failed. The message names it, and `__cause__` is its error."""

    __module__ = "trainbus"


class Abort(KeyboardInterrupt):
    """Raise this on the training thread to leave `fit` at once, without draining the writers."""

    __module__ = "trainbus"


class ResumeWarning(UserWarning):
    """The run goes on, but may not match an unbroken one. The message says why."""

    __module__ = "trainbus"


def warn_inexact(reason: str) -> None:
    warnings.warn(f"This resume may not be exact: {reason}", ResumeWarning, stacklevel=2)


class Failures:
    """All that has gone wrong in one run. Any thread may add to it."""

    def __init__(self) -> None:
        self._errors: list[BaseException] = []
        self._lock = threading.Lock()
        self.main: BaseException | None = None
        """What `fit` is to raise. The others become notes on it."""

    def add(self, error: BaseException, *, main: bool = False) -> None:
        """Add an error. The first error is the main one, unless a later one has `main=True`."""
        with self._lock:
            if error not in self:
                self._errors.insert(0 if main else len(self._errors), error)
                self.main = self._errors[0]

    def __contains__(self, error: object) -> bool:
        return any(error is known for known in self._errors)

    def first_besides(self, kinds: tuple[type[BaseException], ...]) -> BaseException | None:
        return next((each for each in self._errors if not isinstance(each, kinds)), None)

    def raise_any(self) -> None:
        if self.main is not None:
            for other in self._errors[1:]:
                name = type(other).__name__
                self.main.add_note(f"While the run was ending, also: {name}: {other}")
            raise self.main
