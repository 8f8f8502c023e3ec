"""What a batch weighs, and data whose length is not the truth."""

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from tests.support import Noisy, StopAt, assert_same, job, seed, state_of
from trainbus import Backprop, Checkpoints, Engine, Eval

SEQUENCES = [torch.full((7, 2), value) for value in (1.0, 1.0, 1.0, 1.0, 6.0)]


def time_major(samples):
    return torch.stack(samples, 1)


class Sequences(IterableDataset):
    def __iter__(self):
        return iter(SEQUENCES)


class Indexed:
    def __getitem__(self, indices):
        return time_major([SEQUENCES[each] for each in indices])


def stateful():
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")
    return torchdata.StatefulDataLoader(SEQUENCES, 4, collate_fn=time_major)


TIME_MAJOR = {
    "sampler": lambda: DataLoader(SEQUENCES, 4, collate_fn=time_major),
    "workers": lambda: DataLoader(SEQUENCES, 4, collate_fn=time_major, num_workers=1),
    "unbatched": lambda: DataLoader(Indexed(), None, sampler=BatchSampler(range(5), 4, False)),
    "iterable": lambda: DataLoader(Sequences(), 4, collate_fn=time_major),
    "iterable, workers": lambda: DataLoader(Sequences(), 4, collate_fn=time_major, num_workers=1),
    "stateful": stateful,
}


@pytest.mark.parametrize("kind", TIME_MAJOR)
def test_a_time_major_batch_weighs_its_samples(kind):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    step = Backprop(model, optimizer, lambda x: model(x.mean()[None]).sum(), accumulate=2)
    evals = {"val": Eval(TIME_MAJOR[kind](), torch.mean)}
    result = Engine(step).fit(TIME_MAJOR[kind](), epochs=1, evals=evals)
    assert result.metrics == pytest.approx({"train/loss": 2, "val/loss": 2})
    assert model.weight.item() == pytest.approx(-1)


class Claims:
    """Eight lists of indices, whatever its length says."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(torch.randperm(16).view(8, 2).tolist())


class ClaimedBatches(Claims):
    def __iter__(self):
        data = Noisy(16)
        return ((data.x[each], data.y[each]) for each in super().__iter__())


class ClaimingCursor(Claims):
    place = 0

    def __iter__(self):
        data = Noisy(16)
        while self.place < 8:
            self.place += 1
            rows = slice(2 * self.place - 2, 2 * self.place)
            yield data.x[rows] + torch.rand(()), data.y[rows]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


CLAIMING = {
    "sampler": lambda length: DataLoader(Noisy(16), batch_sampler=Claims(length)),
    "iterable": ClaimedBatches,
    "stateful": ClaimingCursor,
}


@pytest.mark.parametrize("length", [0, 3, 4, 5, 8, 11])
@pytest.mark.parametrize(
    ("kind", "custom"),
    [*((kind, False) for kind in CLAIMING), ("sampler", True), ("iterable", True)],
)
def test_a_wrong_length_changes_no_window_and_no_draw(kind, custom, length):
    plain = job(data=CLAIMING[kind](length))
    for _ in range(2):
        for number, batch in enumerate(plain.data, 1):
            (plain.loss(batch) / 4).backward()
            if number % 4 == 0:
                plain.optimizer.step()
                plain.optimizer.zero_grad()

    ours = job(data=CLAIMING[kind](length))
    main = Backprop(ours.model, ours.optimizer, ours.loss, accumulate=4)
    trainer = Engine(lambda batch: main(batch), state={"main": main}) if custom else Engine(main)
    assert trainer.fit(ours.data, epochs=2).step == 4
    assert_same(state_of(ours), state_of(plain))


@pytest.mark.parametrize("kind", CLAIMING)
def test_a_stop_where_the_data_claimed_to_end_loses_no_batch(kind, tmp_path):
    def fit(folder, stop=None):
        run, saver = job(data=CLAIMING[kind](5)), Checkpoints(tmp_path / folder)
        run.trainer.attach(saver, StopAt(stop)).fit(run.data, epochs=2, resume=saver.latest())
        return state_of(run)

    for stop in (5, 6, 8, 13):
        fit("broken", stop)
    assert_same(fit("broken"), fit("whole"))


@pytest.mark.parametrize("make", [list, lambda batches: DataLoader(batches, None)])
def test_a_custom_step_sees_the_update_of_a_short_last_window(make):
    run, moved = job(), []
    main = Backprop(run.model, run.optimizer, run.loss, accumulate=4)

    def step(batch):
        before = run.model[0].bias.clone()
        main(batch)
        moved.append(not torch.equal(before, run.model[0].bias))

    Engine(step, state={"main": main}).fit(make(list(run.data)), epochs=1)
    assert moved == [False, False, False, True, False, True]


def test_a_length_that_changes_between_epochs():
    class Changing(Noisy):
        size = 6

        def set_epoch(self, epoch):
            self.size = (6, 20, 4)[epoch]

        def __len__(self):
            return self.size

    seed(0)
    run, ends = job(data=DataLoader(Changing(), 2), accumulate=2), []
    run.trainer.bus.epoch_end.connect(lambda event: ends.append(event.step))
    run.trainer.fit(run.data, epochs=3)
    assert ends == [2, 7, 8]
