"""A resume reads some data again, and warns if it is not what the run had. Edits take effect."""

import random

import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    random_split,
)

from tests.listening import assert_said, listening
from tests.support import StopAt
from trainbus import Checkpoints, Engine, EpochEnd, EpochStart, IterEnd

ROWS = torch.arange(24.0)
stops = pytest.mark.parametrize("stop", [6, 8], ids="stop at {}".format)


def fit(data, folder, stop=None, handlers=(), **options):
    """The batches of up to three epochs, as lists."""
    torch.manual_seed(0)
    random.seed(0)
    seen, saver = [], Checkpoints(folder, every=None)
    trainer = Engine(lambda batch: seen.append(batch.tolist()), state={"model": torch.nn.ReLU()})
    trainer.attach(saver, StopAt(stop))
    for kind, handler in handlers:
        trainer.on(kind)(handler)
    trainer.fit(data, epochs=3, resume=saver.latest(), **options)
    return seen


def said_at_resume(first, second, folder, stop, **options):
    with listening() as said:
        fit(first, folder, stop, **options)
        fit(second, folder, **options)
    return said


class Picked(Dataset):
    def __init__(self, picks):
        self.picks = list(picks)

    def __len__(self):
        return len(self.picks)

    def __getitem__(self, index):
        return self.picks[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def drawn(seed):
    return random.Random(seed).sample(range(100), 24)


def split_by(seed):
    return random_split(torch.arange(30), [24, 6], torch.Generator().manual_seed(seed))[0]


OTHER_DATA = {
    "other values": lambda n: DataLoader(ROWS + n, 4, shuffle=True),
    "another order of files": lambda n: DataLoader(Picked(sorted(range(24), reverse=bool(n))), 4),
    "an own split": lambda n: DataLoader(Picked(drawn(n)), 4, shuffle=True),
    "another sampler": lambda n: DataLoader(range(100), 4, sampler=drawn(n)),
    "another collate": lambda n: DataLoader(
        Picked(range(24)), 4, collate_fn=lambda x: torch.tensor(x) + n
    ),
    "a stream": lambda n: DataLoader(Stream(drawn(n)), 4),
    "a list": lambda n: list(torch.tensor(drawn(n)).view(6, 4)),
}


@stops
@pytest.mark.parametrize("kind", OTHER_DATA)
def test_other_data_is_seen_and_the_same_data_resumes_in_silence(kind, stop, tmp_path):
    build = OTHER_DATA[kind]
    assert_said(said_at_resume(build(0), build(1), tmp_path / "other", stop), "seed the split")
    assert_said(said_at_resume(build(0), build(0), tmp_path / "same", stop))


@pytest.mark.slow
@stops
def test_other_data_is_seen_through_workers(stop, tmp_path):
    loaders = [DataLoader(Picked(drawn(n)), 4, True, num_workers=1) for n in range(2)]
    assert_said(said_at_resume(*loaders, tmp_path, stop), "another batch")


OTHER_SAMPLES = {
    "random_split": lambda n: DataLoader(split_by(n), 4, shuffle=True),
    "a split inside": lambda n: DataLoader(ConcatDataset([split_by(n)]), 4),
    "a sampler's split": lambda n: DataLoader(range(100), 4, sampler=SubsetRandomSampler(drawn(n))),
    "more samples": lambda n: DataLoader(Picked(range(24 + n)), 4),
}


@stops
@pytest.mark.parametrize("kind", OTHER_SAMPLES)
def test_other_samples_are_refused_unless_the_change_is_applied(kind, stop, tmp_path):
    build = OTHER_SAMPLES[kind]
    fit(build(0), tmp_path, stop)
    with pytest.raises(ValueError, match=r"another training set.*apply_changes=True"):
        fit(build(1), tmp_path)
    assert Checkpoints(tmp_path).latest().step == stop
    with listening():
        assert len(fit(build(1), tmp_path, stop + 2, apply_changes=True)) == 2
    with listening() as said:
        assert fit(build(1), tmp_path)
    assert_said(said)
    assert any(
        "other data" in str(x) for x in Checkpoints(tmp_path).latest().load()["loop"]["journal"]
    )


def test_the_same_samples_in_another_order_are_only_a_doubt(tmp_path):
    loaders = [DataLoader(Subset(ROWS, each), 4) for each in (range(24), range(23, -1, -1))]
    assert_said(said_at_resume(*loaders, tmp_path, 8), "seed the split")


@stops
def test_a_run_that_picks_its_own_subsets_is_not_locked_out(stop, tmp_path):
    def batches(name, built, stop=None):
        subset = split_by(built)
        handlers = [(EpochStart, lambda x: setattr(subset, "indices", split_by(x.epoch).indices))]
        return fit(DataLoader(subset, 4), tmp_path / name, stop, handlers)

    assert batches("a", 10, stop) + batches("a", 11) == batches("b", 12)


class Busy(Dataset):
    """It changes much as it loads, and none of that shapes a sample."""

    def __init__(self):
        self.scratch, self.loads, self.cache, self.last = torch.zeros(2), 0, {}, -1
        self.token = random.SystemRandom().random()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.loads, self.last = self.loads + 1, index
        self.scratch.copy_(self.cache.setdefault(index, torch.full((2,), float(index))))
        return self.scratch + torch.rand(2) + random.random()


class OwnGenerator(Picked):
    def __init__(self):
        super().__init__(range(24))
        self.source = random.Random(0)

    def __getitem__(self, index):
        return index + self.source.random()


class Counting(Picked):
    def __init__(self):
        super().__init__(range(24))
        self.loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return index + 100 * self.loads


class CountingAndSaved(Counting):
    def state_dict(self):
        return {"loads": self.loads}

    def load_state_dict(self, state):
        self.loads = state["loads"]


class ByEpoch(Picked):
    def __init__(self):
        super().__init__(range(24))

    def set_epoch(self, epoch):
        self.picks = drawn(epoch)


@stops
@pytest.mark.parametrize("dataset", [Busy, OwnGenerator, CountingAndSaved, ByEpoch])
def test_a_dataset_whose_changes_are_saved_or_do_not_matter_resumes_in_silence(
    dataset, stop, tmp_path
):
    def batches(name, stop=None):
        return fit(DataLoader(dataset(), 4, shuffle=True), tmp_path / name, stop)

    assert batches("a", stop) + batches("a") == batches("b")


@stops
def test_a_count_that_shapes_the_samples_and_is_not_saved_is_seen(stop, tmp_path):
    said = said_at_resume(DataLoader(Counting(), 4), DataLoader(Counting(), 4), tmp_path, stop)
    assert_said(said, "state_dict and load_state_dict")


@stops
@pytest.mark.parametrize("kind", [EpochStart, EpochEnd])
def test_a_curriculum_that_a_handler_sets_resumes_exactly_or_says_that_it_does_not(
    kind, stop, tmp_path
):
    def batches(name, stop=None):
        dataset = Picked(range(24))
        handlers = [(kind, lambda event: setattr(dataset, "picks", drawn(event.epoch)))]
        return fit(DataLoader(dataset, 4), tmp_path / name, stop, handlers)

    with listening() as said:
        is_exact = batches("a", stop) + batches("a") == batches("b")
    assert is_exact != bool(said) and is_exact == (kind is EpochStart), said


@stops
def test_a_saved_setting_that_a_handler_edits_at_every_step_resumes_in_silence(stop, tmp_path):
    def batches(name, stop=None):
        dataset = CountingAndSaved()
        handlers = [(IterEnd, lambda event: setattr(dataset, "loads", event.step))]
        return fit(DataLoader(dataset, 4), tmp_path / name, stop, handlers)

    assert batches("a", stop) + batches("a") == batches("b")


@pytest.mark.parametrize("dataset", [Busy, CountingAndSaved])
def test_a_count_that_each_epochs_end_resets_or_saves_resumes_in_silence(dataset, tmp_path):
    def batches(name, stop=None):
        rows, loads = dataset(), 0 if dataset is Busy else 7
        handlers = [(EpochEnd, lambda event: setattr(rows, "loads", loads))]
        return fit(DataLoader(rows, 4), tmp_path / name, stop, handlers)

    assert batches("a", 6) + batches("a") == batches("b")


def relabel(loader, epoch):
    loader.dataset.picks[17] = 100 * epoch


def replace_the_rows(loader, epoch):
    loader.dataset.picks = drawn(epoch)[: 24 - 4 * epoch]


def replace_the_inner_dataset(loader, epoch):
    loader.dataset.picks = Picked(drawn(epoch))


def resize_the_batches(loader, epoch):
    loader.batch_sampler.batch_size = 2 + epoch


def replace_collate(loader, epoch):
    loader.collate_fn = lambda rows: torch.tensor(rows) * epoch


@pytest.mark.parametrize(
    ("kind", "workers"), [(EpochStart, 0), pytest.param(EpochEnd, 1, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "edit",
    [relabel, replace_the_rows, replace_the_inner_dataset, resize_the_batches, replace_collate],
)
def test_a_handlers_edit_gives_the_batches_of_a_plain_loop(edit, workers, kind, tmp_path):
    wanted, plain = [], DataLoader(Picked(range(24)), 4)
    for epoch in (1, 2, 3):
        if kind is EpochStart or epoch > 1:
            edit(plain, epoch - (kind is EpochEnd))
        wanted += [batch.tolist() for batch in plain]
    loader = DataLoader(Picked(range(24)), 4, num_workers=workers)
    handlers = [(kind, lambda event: edit(loader, event.epoch))]
    assert fit(loader, tmp_path, None, handlers) == wanted


class Rewinding:
    """Its own iterator, as hand-written prefetchers are."""

    def __iter__(self):
        self.left = list(torch.randperm(24).view(6, 4))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class RewindingWithLength(Rewinding):
    def __len__(self):
        return 6


class RewindingWithoutSaying(Rewinding):
    def __len__(self):
        raise RuntimeError("call iter first")


class RewindingAtItsEnd:
    """As DALI's iterators do with `auto_reset`."""

    place = 0

    def __len__(self):
        return 6

    def __iter__(self):
        return self

    def __next__(self):
        self.place = (self.place + 1) % 7
        if not self.place:
            raise StopIteration
        return torch.tensor([self.place])


@pytest.mark.parametrize("stop", [6, 8])
@pytest.mark.parametrize(
    "loader", [Rewinding, RewindingWithLength, RewindingWithoutSaying, RewindingAtItsEnd]
)
def test_a_loader_that_rewinds_itself_gives_the_batches_of_a_plain_loop(loader, stop, tmp_path):
    torch.manual_seed(0)
    plain = loader()
    wanted = [batch.tolist() for _ in range(3) for batch in plain]
    assert fit(loader(), tmp_path, stop) + fit(loader(), tmp_path) == wanted


@pytest.mark.parametrize(("stop", "phrases"), [(20, []), (120, ["first 120 batches"])])
def test_only_a_long_replay_announces_itself(stop, phrases, tmp_path):
    streams = [DataLoader(Stream(range(130)), 1) for _ in range(2)]
    assert_said(said_at_resume(*streams, tmp_path, stop), *phrases)


def test_an_indexed_dataset_needs_no_replay_and_announces_none(tmp_path):
    loaders = [DataLoader(Busy(), 1, sampler=list(range(24)) * 6) for _ in range(2)]
    fit(loaders[0], tmp_path, 2 * 144 + 140)
    with listening() as said:
        assert len(fit(loaders[1], tmp_path)) == 4
    assert loaders[1].dataset.loads < 10 and not said
