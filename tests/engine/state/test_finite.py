import pytest
import torch

from trainbus.engine.state.finite import JOINED_AT_ONCE, all_finite


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("place", [0, JOINED_AT_ONCE - 1, JOINED_AT_ONCE, -3, -2, -1])
def test_one_bad_number_is_found_among_many_tensors(place, bad):
    tensors = [torch.ones(n % 3 + 1, 2).t() for n in range(JOINED_AT_ONCE + 9)]
    tensors += [torch.ones(()), torch.ones(3).bfloat16(), torch.ones(100_000)]
    assert all_finite([*tensors, torch.empty(0), torch.arange(3)])
    tensors[place][(-1,) * tensors[place].ndim] = bad
    assert not all_finite(tensors)


def test_a_sum_that_overflows_is_no_alarm():
    assert all_finite([torch.full((4,), 3e38), torch.full((4,), 3e38)])
