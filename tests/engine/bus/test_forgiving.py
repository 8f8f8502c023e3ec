"""`trainer.on(Event, errors="warn")`."""

import pytest

from tests.support import counter
from trainbus import Abort, EpochEnd, IterEnd, Stop


@pytest.mark.parametrize("in_background", [False, True])
def test_a_failure_is_a_warning_and_the_handler_gets_the_later_events(in_background, caplog):
    trainer, seen = counter(), []

    def chat(event):
        seen.append(event.step)
        raise ConnectionError("the service is down")

    async def chat_later(event):
        chat(event)

    trainer.on(IterEnd, errors="warn")(chat_later if in_background else chat)
    assert trainer.fit(range(12), epochs=1).reason == "finished" and seen == list(range(1, 13))
    first, second = caplog.messages
    assert first.startswith("chat") and "IterEnd" in first and "the service is down" in first
    assert "10 times" in second


def test_its_commands_count_and_it_can_be_detached():
    trainer = counter()

    @trainer.on(IterEnd, errors="warn")
    def stop(event):
        return Stop("asked")

    assert trainer.fit(range(3), epochs=1).reason == "asked"
    trainer.detach(stop)
    assert not trainer.bus.iter_end.receivers


@pytest.mark.parametrize(("kind", "error"), [(EpochEnd, OSError), (IterEnd, Abort)])
def test_it_covers_neither_another_event_nor_an_abort(kind, error):
    trainer = counter()

    @trainer.on(EpochEnd)
    @trainer.on(IterEnd, errors="warn")
    def fail(event):
        raise error(type(event).__name__)

    with pytest.raises(error, match=kind.__name__):
        trainer.fit(range(3), epochs=1)


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="'raise' or 'warn'"):
        counter().on(IterEnd, errors="ignore")
