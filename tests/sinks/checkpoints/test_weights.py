import copy
import os
import stat

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.support import Holder, assert_same, torchrun
from trainbus import Backprop, Checkpoint, Checkpoints, Engine, Eval, Monitor, Snapshot, ValEnd
from trainbus._checkpoint.weights import without_optimizers
from trainbus.sinks import cli


def net(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def compiled(model):
    return torch.compile(model, backend="eager")


def handmade(folder, modules, **more):
    contents = {"format": Snapshot.FORMAT, "step": 1, "epoch": 1, "metrics": {}, "modes": {}}
    contents |= {"modules": list(modules), "loop": {"settings": {}}, "subscribers": {}}
    contents |= {"state": {name: each.state_dict() for name, each in modules.items()}, **more}
    torch.save(contents, folder / "file.pt")
    return Checkpoint.read(folder / "file.pt")


def exported(path, *options):
    safetensors = pytest.importorskip("safetensors.torch")
    assert cli.main(["export", str(path), *options]) == 0
    return safetensors.load_file(path.with_name("model.safetensors"))


def with_a_compiled_layer(model):
    return nn.Sequential(model[0], compiled(model[1]), model[2])


WRAPS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "a compiled layer": with_a_compiled_layer,
    "all three": lambda model: compiled(nn.DataParallel(with_a_compiled_layer(model))),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_scored_weights_load_into_any_wrapping(wrap, tmp_path):
    trained, model, average = net(), net(), torch.full((3, 2), 7.0)
    trained(torch.randn(4, 2))
    saved = handmade(tmp_path, {"net": trained}, scored={"net": {"0.weight": average}})
    saved.load_into(WRAPS[wrap](model))
    assert_same(dict(model.cpu().state_dict()), {**trained.state_dict(), "0.weight": average})
    assert_same(saved.load()["state"]["net"], trained.state_dict())


def test_export_and_the_weights_only_file_hold_the_scored_weights(tmp_path):
    trained, model, average = net(), net(), torch.full((3, 2), 7.0)
    saved = handmade(tmp_path, {"model": trained}, scored={"model": {"0.weight": average}})
    torch.save(without_optimizers(saved.load()), tmp_path / "best.pt")
    best = Checkpoint.read(tmp_path / "best.pt")
    best.load_into(model)
    found = [model.state_dict(), best.load()["state"]["model"]]
    for weights in (*found, exported(saved.path), exported(best.path)):
        assert torch.equal(weights["0.weight"], average)
        assert torch.equal(weights["2.weight"], trained[2].weight)


class Shifting(nn.Linear):
    """Its bias is larger by one while it is in eval mode."""

    def train(self, mode=True):
        self.bias.data += int(self.training) - int(mode)
        return super().train(mode)


@pytest.mark.parametrize("wrap", [lambda model: model, compiled, nn.DataParallel])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("in_eval", [[], ["1"], ["", "1"], ["", "0", "1"]], ids=str)
def test_weights_are_loaded_in_the_saved_modes(in_eval, training, wrap, tmp_path):
    trained, model = (nn.Sequential(Shifting(1, 1), Shifting(1, 1)) for _ in range(2))
    for name, layer in trained.named_children():
        nn.init.constant_(layer.bias, 5.0 + (name in in_eval))
    saved = handmade(tmp_path, {"model": trained}, modes={"model": in_eval})
    wrapped = wrap(model).train(training)
    model[0].eval()
    saved.load_into(wrapped)
    assert [each.training for each in model.modules()] == [training, False, training]
    assert [layer.bias.item() for layer in model] == [6.0, 5.0 if training else 6.0]


@pytest.mark.parametrize(
    ("model", "name", "words"),
    [
        (net(), None, r"2 modules.*name=.*\['a', 'b'\]"),
        (net(), "c", r"no weights named 'c'.*\['a', 'b'\]"),
        (net(4), "a", r"0.weight is \(3, 2\) there and \(4, 2\) here.*Nothing was changed"),
        (net()[:2], "a", "the model has no 2.weight"),
        (net().append(nn.Linear(1, 1)), "a", "it lacks 3.weight"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(model, name, words, tmp_path):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=words):
        handmade(tmp_path, {"a": net(), "b": net()}).load_into(model, name)
    assert_same(model.state_dict(), before)


def test_a_lazy_model_and_a_loss_module_beside_it(tmp_path):
    trained, model = nn.Linear(2, 3), nn.LazyLinear(3)
    handmade(tmp_path, {"net": trained, "loss": nn.MSELoss()}).load_into(model)
    assert torch.equal(model.weight, trained.weight)


class Average:
    def __init__(self, model, nested):
        self.model, self.average, self.nested = model, AveragedModel(model), nested

    def on_iter_end(self, event):
        self.average.update_parameters(self.model)

    def state_dict(self):
        state = self.average.state_dict()
        return {"shadow": state, "decay": 0.5} if self.nested else state

    def load_state_dict(self, state):
        raise NotImplementedError


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["Average", "entry"])
def test_a_weights_only_best_holds_all_that_was_scored(name, nested, tmp_path):
    model, scale, seen = nn.Linear(200, 200), nn.Parameter(torch.ones(())), {}
    average, batch = Average(model, nested), torch.ones(2, 200)
    adam = torch.optim.Adam([*model.parameters(), scale])
    step = Backprop(model, adam, lambda x: (scale * model(x)).square().mean())
    saver = Checkpoints(tmp_path, best=Monitor("val/loss", "max"), best_weights_only=True)
    trainer = Engine(step, state={"entry": average} if name == "entry" else {}).attach(saver)
    if name == "entry":
        trainer.bus.iter_end.connect(lambda event: average.on_iter_end(event))
    else:
        trainer.attach(average)

    @trainer.on(ValEnd)
    def note(event):
        seen[event.step] = copy.deepcopy(average.average.module.state_dict()), scale.item()

    evals = {"val": Eval([batch], lambda x: 1.0)}
    trainer.fit([batch] * 3, epochs=4, evals=evals)
    best, plain, averaged = saver.best(), nn.Linear(200, 200), AveragedModel(model)
    weights, loose = seen[best.step]
    best.load_into(plain, name)
    best.load_into(averaged, name)
    for found in (plain.state_dict(), averaged.module.state_dict()):
        assert_same(found, weights)
    assert best.load()["state"]["loose_parameters"]["0"].item() == loose
    assert best.path.stat().st_size < 0.55 * saver.latest().path.stat().st_size
    assert torch.equal(exported(best.path, "--module", name)["weight"], weights["weight"])


def test_a_weights_only_best_holds_no_optimizer_wherever_it_is(tmp_path):
    model = nn.Linear(1, 1)
    adam = torch.optim.Adam(model.parameters())
    inner, one = adam.state_dict(), torch.ones(1)
    wrapper = Holder({"inner": inner, "slow": one})
    wrapper.param_groups = adam.param_groups
    state = {"model": model, "wrapper": wrapper, "probe": Holder({"all": [inner], "w": one})}
    saver = Checkpoints(tmp_path, best=Monitor("train/loss", "min"), best_weights_only=True)
    Engine(float, state=state).attach(saver, Holder(inner)).fit([1], epochs=1)
    contents = saver.best().load()
    assert contents["state"].keys() == {"model", "probe"}
    assert contents["state"]["probe"] == {"value": {"all": [None], "w": one}}
    assert contents["subscribers"]["Holder"] == {}


def test_entries_that_are_no_state_dicts_stay_in_a_weights_only_file(tmp_path):
    model = net()
    state = {"model": model.state_dict(), "carry": torch.ones(2), "marks": [1, torch.ones(1)]}
    saved = handmade(tmp_path, {"model": model}, state=state)
    assert_same(without_optimizers(saved.load())["state"], state)
    with pytest.raises(ValueError, match=r"one of \['model'\]"):
        saved.load_into(model, "carry")


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_an_exported_file_follows_the_umask(umask, tmp_path):
    saved, before = handmade(tmp_path, {"model": net()}), os.umask(umask)
    try:
        exported(saved.path)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "model.safetensors").stat().st_mode) == 0o666 & ~umask


ON_RANKS = """
import sys, torch
from torch import nn
from trainbus import distribute
from trainbus import Checkpoint

saved = Checkpoint.read(sys.argv[1])
for shard in (False, True):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model = distribute(model, shard=shard)
    saved.load_into(model)
    found = [getattr(t, "full_tensor", lambda t=t: t)() for t in model.state_dict().values()]
    wanted = saved.load()["state"]["model"].values()
    assert all(torch.equal(one, other) for one, other in zip(found, wanted, strict=True))
    print("loaded", flush=True)
torch.distributed.barrier()
"""


@pytest.mark.slow
def test_weights_load_into_ddp_and_fsdp2(tmp_path):
    (tmp_path / "load.py").write_text(ON_RANKS)
    done = torchrun(2, tmp_path / "load.py", handmade(tmp_path, {"model": net()}).path)
    assert done.stdout.count("loaded") == 4
