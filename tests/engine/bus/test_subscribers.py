import pytest

from tests.support import Rows, counter, job
from trainbus import (
    MetricLog,
    ValEnd,
)


def subscriber(**methods):
    return type("Mine", (), methods)()


async def writer(self, event):
    pass


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (subscriber(on_epoch_ended=writer), "Did you mean on_epoch_end"),
        (subscriber(on_iter_end=lambda self, trainer, event: None), "exactly one argument"),
        (subscriber(), "no handler"),
        (subscriber(on_snapshot=lambda self, event: None), "must be `async def`"),
        (subscriber(on_closed=writer), "must be a plain `def`"),
        (subscriber(on_iter_end=writer, state_dict=lambda self: {}), "both state_dict"),
        (Rows, "not the class"),
        ([Rows()], "Unpack"),
        (lambda event: None, "decorator"),
    ],
)
def test_attach_refuses_mistakes_and_attaches_nothing(target, words):
    trainer = counter()
    with pytest.raises(TypeError, match=words):
        trainer.attach(Rows(), target)
    assert not trainer.bus.iter_end.receivers


def test_on_needs_an_event_class():
    with pytest.raises(TypeError, match=ValEnd.__name__):
        counter().on("val_end")


def test_methods_that_would_never_run_are_refused():
    class PlainFlush:
        async def on_iter_end(self, event): ...
        def flush(self): ...

    class NoWriter:
        def on_iter_end(self, event): ...
        async def flush(self): ...

    class PlainWrite(MetricLog):
        def write(self, rows): ...

    for kind in (PlainFlush, NoWriter):
        with pytest.raises(TypeError, match="flush would never be called"):
            job().trainer.attach(kind())
    with pytest.raises(TypeError, match="async def write"):
        PlainWrite()
