"""Quantised weights, quantised moments and self-tuning optimizers, with the real libraries."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from trainbus import (
    Backprop,
    Engine,
    IterEnd,
    ResumeWarning,
    Rollback,
    RunFolder,
    Stop,
    verify_resume,
)
from trainbus._common.trees import first_difference, tensors_in
from trainbus.engine.state.copying import Copy, Unsavable
from trainbus.engine.state.finite import all_finite, is_finite
from trainbus.sinks.checkpoints.export import export_weights

DATA = list(torch.randn(4, 8, 64, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(autouse=True)
def eager():
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        yield


def on_a_frozen(layer):
    model = nn.Sequential(nn.Linear(64, 64), layer, nn.Linear(64, 2))
    return model, torch.optim.AdamW([*model[0].parameters(), *model[2].parameters()])


def bnb_4bit():
    bnb = pytest.importorskip("bitsandbytes")
    return on_a_frozen(bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu"))


def bnb_8bit():
    bnb = pytest.importorskip("bitsandbytes")
    return on_a_frozen(bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False).to("cpu"))


def ao_weights(config):
    def build():
        ao = pytest.importorskip("torchao.quantization")
        layer = nn.Linear(64, 64, bias=False).requires_grad_(False)
        ao.quantize_(layer, getattr(ao, config)())
        model = nn.Sequential(layer, nn.Linear(64, 2))
        return model, torch.optim.AdamW(model[1].parameters())

    return build


def ao_moments(name, dtype=torch.float32):
    def build():
        model = nn.Linear(64, 64, dtype=dtype)
        return model, getattr(pytest.importorskip("torchao.optim"), name)(model.parameters())

    return build


def prodigy():
    model = nn.Linear(64, 10)
    return model, pytest.importorskip("prodigyopt").Prodigy(model.parameters(), slice_p=11)


JOBS = {
    "bnb 4-bit": bnb_4bit,
    "bnb 8-bit": bnb_8bit,
    "int8 weights": ao_weights("Int8WeightOnlyConfig"),
    "int8 activations": ao_weights("Int8DynamicActivationInt8WeightConfig"),
    "fp8 weights": ao_weights("Float8WeightOnlyConfig"),
    "8-bit moments": ao_moments("AdamW8bit"),
    "4-bit moments": ao_moments("AdamW4bit", torch.bfloat16),
    "fp8 moments": ao_moments("AdamWFp8"),
    "prodigy": prodigy,
}
each_job = pytest.mark.parametrize("build", JOBS.values(), ids=JOBS)


def engine(build, seed=0):
    torch.manual_seed(seed)
    model, optimizer = build()
    return Engine(trainer_step(model, optimizer)), model, optimizer


def trainer_step(model, optimizer):
    dtype = optimizer.param_groups[0]["params"][0].dtype
    return Backprop(model, optimizer, lambda x: model(x.to(dtype)).square().mean())


def state_of(*parts):
    return Copy().take({str(n): each.state_dict() for n, each in enumerate(parts)})


@each_job
@pytest.mark.parametrize("frozen", [{}, {"frozen": "once"}], ids=["whole", "once"])
def test_a_stopped_job_resumes_to_the_same_bits(build, frozen, tmp_path):
    trainer, *whole = engine(build)
    trainer.fit(DATA, epochs=2)

    (trainer, *_), run = engine(build), RunFolder(tmp_path, progress=False, **frozen)
    trainer.on(IterEnd)(lambda event: Stop("pause", final=False) if event.step == 6 else None)
    trainer.attach(run).fit(DATA, epochs=2, dry_run=True)
    trainer.fit(DATA, epochs=2)
    stored = torch.load(run.latest().path, weights_only=True)
    assert {type(each) for each in tensors_in(stored)} == {torch.Tensor}

    (trainer, *resumed), run = engine(build, 1), RunFolder(tmp_path, progress=False, **frozen)
    trainer.attach(run).fit(DATA, epochs=2, resume=run.latest())
    assert first_difference(state_of(*whole), state_of(*resumed)) is None
    assert all_finite(tensors_in([each.state_dict() for each in resumed]))

    fresh = engine(build, 2)[1]
    run.latest().load_into(fresh)
    batch = DATA[0].to(resumed[1].param_groups[0]["params"][0].dtype)
    assert torch.equal(fresh(batch), whole[0](batch))


@each_job
def test_a_roll_back_restores_the_checkpoints_bits(build, tmp_path):
    trainer, *whole = engine(build)
    trainer.fit(DATA, epochs=1)
    trainer = Engine(trainer_step(*whole))
    trainer.fit(DATA[1:], epochs=1)
    (trainer, *parts), steps = engine(build), []

    @trainer.on(IterEnd)
    def once(event):
        steps.append(event.step)
        return Rollback(5, 5) if len(steps) == 6 else None

    trainer.attach(RunFolder(tmp_path, progress=False)).fit(DATA, epochs=2)
    assert steps.count(5) == 2
    assert first_difference(state_of(*whole), state_of(*parts)) is None


@each_job
def test_verify_resume_finds_no_difference(build):
    assert verify_resume(lambda: (engine(build)[0], DATA), steps=6) is None


def test_export_needs_no_torchao(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    (trainer, model, _), run = engine(JOBS["int8 weights"]), RunFolder(tmp_path, progress=False)
    trainer.attach(run).fit(DATA, epochs=1)
    export_weights(run.latest(), None, tmp_path / "here.safetensors")
    subprocess.run([sys.executable, "-m", "trainbus", "export", tmp_path], check=True)
    for name in ("here", "model"):
        written = safetensors.load_file(tmp_path / f"{name}.safetensors")
        assert torch.equal(written["0.weight.qdata"], model[0].weight.qdata)
    with pytest.raises(ValueError, match="0.weight is a Int8Tensor"):
        run.latest().load_into(nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 2)))


def test_a_wrapper_is_finite_if_its_inner_tensors_are():
    weight = engine(JOBS["int8 weights"])[1][0].weight
    assert is_finite(weight)
    weight.scale[0] = torch.nan
    assert not all_finite([weight])


def test_a_wrapper_that_hides_its_values_is_refused_by_name():
    class Hidden(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    hidden = torch.Tensor._make_wrapper_subclass(Hidden, (2,))
    assert is_finite(hidden)
    with pytest.raises(Unsavable, match=r"state\.w: a Hidden hides"):
        Copy().take({"w": hidden}, "state")
