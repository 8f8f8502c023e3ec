"""Collects all that a run says, for tests of what it must and must not say."""

import contextlib
import logging
import warnings


@contextlib.contextmanager
def listening():
    """Gives a list that fills with each `UserWarning`, and each warning of trainbus's logger."""
    said, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("trainbus")
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for ours in (r"(trainbus|tests)\..*", "__main__"):
            warnings.filterwarnings("always", category=UserWarning, module=ours)
        warnings.showwarning = lambda message, *_, **__: said.append(str(message))
        try:
            yield said
        finally:
            logger.removeHandler(handler)


def assert_said(said, *phrases):
    """There is one message for each phrase, in that order, and no other."""
    assert len(said) == len(phrases), said
    for message, phrase in zip(said, phrases, strict=True):
        assert phrase in message, said
