import pytest

from tests.random_jobs import histories
from tests.random_jobs.check import check


def numbers(fast, in_all):
    slow = (pytest.param(n, marks=pytest.mark.slow) for n in range(in_all) if n not in fast)
    return pytest.mark.parametrize("number", [*fast, *slow])


def is_short(history):
    return [chapter.last_epoch for chapter in history.chapters] == [1, 2]


# The last three roll back over a dataset's growth, an unfreezing, and an added lazy group.
@numbers([*range(25), 168, 596, 973], 100)
def test_a_job_equals_a_hand_written_loop_and_resumes_exactly(number):
    assert check(number) == "exact"


@numbers([n for n in range(115) if is_short(histories.choose(n))][:15], 115)
def test_a_history_ends_the_same_with_kills_and_without_its_bad_batches(number):
    history = histories.choose(number)
    assert histories.check(number) >= len(history.poisoned | history.suspect)
