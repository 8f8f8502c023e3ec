import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainbus.engine.state.copying import plan_slabs


@given(st.lists(st.integers(0, 10**9), max_size=60))
def test_every_piece_gets_a_place_of_its_own_in_a_slab(sizes):
    slabs = plan_slabs(sizes)
    assert sorted(i for _, places in slabs for i, _ in places) == list(range(len(sizes)))
    for size, places in slabs:
        ends = [0] + [start + sizes[index] for index, start in places]
        assert [start for _, start in places] == ends[:-1] and ends[-1] <= size
        assert size.bit_count() == 1


@pytest.mark.parametrize(("layers", "width"), [(6, 768), (12, 768), (24, 1024), (48, 1600)])
def test_a_transformer_with_adam_wastes_under_a_tenth(layers, width):
    block = [3 * width**2, width**2, 4 * width**2, 4 * width**2, *[width] * 6, 3 * width, 4 * width]
    sizes = [4 * each for each in (50257 * width, 1024 * width, *block * layers)] * 3
    slabs = plan_slabs(sizes)
    assert len(slabs) <= 8 and sum(size for size, _ in slabs) <= 1.1 * sum(sizes)
