"""The loaders of other libraries train as in a plain loop, and resume exactly or say why not."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.listening import assert_said, listening
from tests.support import StopAt
from trainbus import Checkpoints, Engine, Eval, Repeat

pytestmark = pytest.mark.slow  # The imports take seconds.


def fit(build, folder, stop=None, **limit):
    torch.manual_seed(0)
    seen, saver = [], Checkpoints(folder, every=None)
    trainer = Engine(lambda batch: seen.append(repr(batch)), state={"model": torch.nn.ReLU()})
    trainer.attach(saver, StopAt(stop))
    trainer.fit(build(), resume=saver.latest(), **(limit or {"epochs": 3}))
    return seen


def in_a_plain_loop(build):
    torch.manual_seed(0)
    data, seen = build(), []
    for epoch in range(3):
        for each in (data, getattr(data, "dataset", None)):
            getattr(each, "set_epoch", int)(epoch)
        seen += [repr(batch) for batch in data]
    return seen


def assert_trains_and_resumes(build, folder):
    wanted = in_a_plain_loop(build)
    stops = (len(wanted) // 3, len(wanted) // 3 + 2, None)
    assert [each for stop in stops for each in fit(build, folder, stop)] == wanted


@pytest.fixture(scope="module")
def rows():
    return pytest.importorskip("datasets").Dataset.from_dict({"i": list(range(24))})


@pytest.fixture(scope="module")
def stateful_loader():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def stream(rows):
    return rows.to_iterable_dataset(num_shards=3)


def shuffled(rows):
    return stream(rows).shuffle(seed=1, buffer_size=8)


HUGGING_FACE = {
    "table with a random transform": lambda rows: DataLoader(
        rows.with_transform(lambda x: {"i": torch.tensor(x["i"]) + torch.rand(len(x["i"]))}),
        4,
        shuffle=True,
    ),
    "shuffled stream": lambda rows: DataLoader(shuffled(rows), 4),
    "stream that batches": lambda rows: stream(rows).batch(4),
    "shuffled stream that batches": lambda rows: shuffled(rows).filter(bool).batch(4),
}


@pytest.mark.parametrize("kind", HUGGING_FACE)
def test_hugging_face_data_trains_and_resumes_as_in_a_plain_loop(kind, rows, tmp_path):
    assert_trains_and_resumes(lambda: HUGGING_FACE[kind](rows), tmp_path)


@pytest.mark.parametrize("kind", ["stream that batches", "shuffled stream"])
def test_a_hugging_face_stream_can_be_repeated(kind, rows, tmp_path):
    def build():
        return HUGGING_FACE[kind](rows)

    parts = [fit(lambda: Repeat(build()), tmp_path, stop, steps=18) for stop in (6, 8, None)]
    assert [each for part in parts for each in part] == in_a_plain_loop(build)


@pytest.mark.parametrize("stop", [3, 6])
def test_a_hugging_face_table_that_is_shuffled_otherwise_is_seen(stop, rows, tmp_path):
    fit(lambda: DataLoader(rows.shuffle(seed=1), 4), tmp_path, stop)
    with listening() as said:
        fit(lambda: DataLoader(rows.shuffle(seed=2), 4), tmp_path)
    assert_said(said, "seed the split")


def test_a_stream_in_a_stateful_loader_resumes(rows, stateful_loader, tmp_path):
    assert_trains_and_resumes(lambda: stateful_loader(stream(rows), 4), tmp_path)


def test_a_shuffled_stream_in_a_stateful_loader_is_said_to_lose_samples(
    rows, stateful_loader, tmp_path
):
    with listening() as said:
        for stop in (2, None):
            fit(lambda: stateful_loader(shuffled(rows), 4), tmp_path, stop)
    assert_said(said, "A plain DataLoader reads the stream again")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: x.with_format("torch"), stream])
def test_hugging_face_data_without_a_loader_is_named_once(wrap, rows):
    with listening() as said:
        Engine(lambda row: None).fit(wrap(rows), epochs=2)
    assert_said(said, "each step gets a single row")


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")

    def build(**options):
        config = accelerate.DataLoaderConfiguration(**options)
        return accelerate.Accelerator(cpu=True, dataloader_config=config)

    yield build
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("options", [{}, {"use_seedable_sampler": True}], ids=str)
def test_accelerates_loader_trains_and_resumes_as_in_a_plain_loop(options, accelerator, tmp_path):
    def build():
        return accelerator(**options).prepare(DataLoader(range(22), 4, shuffle=True))

    assert_trains_and_resumes(build, tmp_path)


@pytest.mark.parametrize("stop", [2, 6])
def test_accelerates_stateful_loader_resumes_exactly_or_says_so(stop, accelerator, tmp_path):
    def build():
        return accelerator(use_stateful_dataloader=True).prepare(DataLoader(range(22), 4, True))

    with listening() as said:
        seen = fit(build, tmp_path, stop) + fit(build, tmp_path)
    assert seen == in_a_plain_loop(build) or "may not be exact" in "".join(said)


def test_accelerates_loader_validates_and_predicts_each_sample_once(accelerator):
    loader = accelerator().prepare(DataLoader(torch.arange(10.0), 4))
    assert Engine().evaluate({"val": Eval(loader, lambda x: {"x": x.mean()})}) == {"val/x": 4.5}
    assert Engine().predict(loader, lambda x: x.tolist()) == list(range(10))


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size", "sequential"])
def test_lightnings_combined_loader_trains_and_resumes_as_in_a_plain_loop(mode, tmp_path):
    combined = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader

    def build():
        return combined([DataLoader(range(size), 2, shuffle=True) for size in (6, 10)], mode)

    assert_trains_and_resumes(build, tmp_path)
