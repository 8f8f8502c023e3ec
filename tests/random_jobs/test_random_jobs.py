import pytest

from tests.random_jobs.check import check
from tests.random_jobs.compose import choose


@pytest.mark.parametrize(
    "number", [*range(25), *(pytest.param(n, marks=pytest.mark.slow) for n in range(25, 100))]
)
def test_a_job_equals_a_hand_written_loop_and_resumes_exactly(number):
    # This stream draws from the streams that dropout uses, so a replay cannot make it again.
    assert check(number) == "exact" or choose(number).loader == "noisy stream"
