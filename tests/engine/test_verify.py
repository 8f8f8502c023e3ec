import numpy as np
import pytest
from torch.optim.swa_utils import AveragedModel

from tests.support import job
from trainbus import Backprop, Engine, WarmupCosine, verify_resume


@pytest.mark.parametrize("saved", [True, False])
def test_verify_resume_finds_an_average_left_out_of_state(saved):
    def build():
        run = job()
        ema, backprop = AveragedModel(run.model), Backprop(run.model, run.optimizer, run.loss)

        def step(batch):
            loss = backprop(batch)
            ema.update_parameters(run.model)
            return loss

        state = {"main": backprop, "ema": ema} if saved else {"main": backprop}
        return Engine(step, state=state).attach(WarmupCosine()), run.data, run.evals

    if saved:
        assert verify_resume(build) is None
    else:
        with pytest.raises(AssertionError, match=r"tensor .*step\.ema\.n_averaged is not the same"):
            verify_resume(build)


def test_verify_resume_tells_an_unsteady_job_from_a_bad_resume():
    def build():
        run = job(start=int(np.random.default_rng().integers(2**30)))
        return run.trainer, run.data

    with pytest.raises(AssertionError, match="Even two unbroken runs"):
        verify_resume(build)
