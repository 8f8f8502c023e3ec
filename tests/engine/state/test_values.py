import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays_of

from tests.support import Holder, StopAt, assert_same, job
from trainbus import Checkpoints, IterEnd
from trainbus._checkpoint import schema
from trainbus.engine.run.trial import through_a_file
from trainbus.engine.state.copying import Copy


@given(
    arrays_of.arrays(
        arrays_of.scalar_dtypes() | arrays_of.array_dtypes() | arrays_of.unicode_string_dtypes(),
        arrays_of.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_array_comes_back_from_a_safe_file(array):
    state = {"plain": array, "views": [array.T, (array[::-2] if array.ndim else array,)]}
    assert_same(schema.decode_arrays(through_a_file(Copy().take(state))), state)


def test_an_array_is_saved_as_it_was_and_loaded_as_an_array(tmp_path):
    run, saver, rows = job(), Checkpoints(tmp_path, keep=None), np.zeros(5000)
    run.trainer.on(IterEnd)(lambda event: rows.fill(event.step))
    run.trainer.attach(saver, Holder(rows)).fit(run.data, epochs=2)
    first = saver.latest().read(tmp_path / "step-00000006.pt")
    assert_same(first.load()["subscribers"]["Holder"]["value"], np.full(5000, 6.0))


def test_plain_values_are_restored_as_the_run_left_them(tmp_path):
    def fit(folder, stop):
        zeros, total, array = torch.zeros(2), torch.zeros(2), np.zeros(2)
        state = {
            "count": torch.zeros(()),
            "array": array,
            "carry": {"h": zeros, "c": zeros, "total": total, "gone": 1},
            "seen": collections.defaultdict(list),
            "history": [],
        }
        run, saver = job(engine={"state": state}), Checkpoints(tmp_path / folder)

        @run.trainer.attach(saver, StopAt(stop)).on(IterEnd)
        def advance(event):
            carry = state["carry"]
            state["count"].add_(1), total.add_(carry["h"]), np.add(array, 1, out=array)
            carry["h"], carry["c"] = carry["c"] + zeros + 1, carry["h"] * 2
            carry.pop("gone", None)
            state["seen"][event.step % 5].append(array.copy())
            state["history"].append((event.step, torch.rand(1)))

        run.trainer.fit(run.data, steps=1, dry_run=True)
        run.trainer.fit(run.data, steps=9, resume=saver.latest())
        assert state["carry"]["total"] is total and state["count"] == array[0] == (stop or 9)
        return state, zeros

    fit("b", 3)
    assert_same(fit("b", None), fit("a", None))


@pytest.mark.parametrize(
    ("later", "words"), [(np.zeros(3), r"\(2,\) there and \(3,\) here"), ([], "and a list here")]
)
def test_a_value_that_does_not_fit_is_refused(later, words, tmp_path):
    run, saver = job(engine={"state": {"rows": np.zeros(2)}}), Checkpoints(tmp_path)
    run.trainer.attach(saver).fit(run.data, steps=1)
    with pytest.raises(ValueError, match=words):
        job(engine={"state": {"rows": later}}).trainer.fit(run.data, steps=2, resume=saver.latest())
