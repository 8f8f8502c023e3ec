"""`trainer.on(Event, errors="warn")`: a handler whose exceptions do not end the run."""

import functools
import logging

from trainbus.engine.bus.subscribers import Handler, is_async, label_of


def warning_of_errors(handler: Handler) -> Handler:
    """Wrap a handler so that it only warns: of its 1st failure, its 10th, its 100th and so on."""
    failures, next_warning = 0, 1

    def warn(error: Exception, event: object) -> None:
        nonlocal failures, next_warning
        failures += 1
        if failures == next_warning:
            next_warning *= 10
            times = f" ({failures:,} times so far)" if failures > 1 else ""
            logging.getLogger("trainbus").warning(
                "%s failed on %s%s, and the run goes on: %r",
                *(label_of(handler), type(event).__name__, times, error),
            )

    def call(event: object) -> object:
        try:
            return handler(event)
        except Exception as error:
            warn(error, event)
        return None

    async def call_async(event: object) -> object:
        try:
            return await handler(event)
        except Exception as error:
            warn(error, event)
        return None

    return functools.wraps(handler, updated=())(call_async if is_async(handler) else call)
