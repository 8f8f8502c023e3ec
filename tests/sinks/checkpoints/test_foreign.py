"""Another tool's checkpoint is named for what it is, with the way to start from it."""

import argparse
import os

import pytest
import torch

from trainbus import Checkpoint, Checkpoints, DamagedCheckpoint

MODEL = torch.nn.Linear(3, 1)
WEIGHTS = MODEL.state_dict()
LIGHTNING = {"state_dict": WEIGHTS, "global_step": 9, "pytorch-lightning_version": "2.6.0"}


def words_for(path):
    with pytest.raises(ValueError, match="load_state_dict") as caught:
        Checkpoint.read(path)
    assert not isinstance(caught.value, DamagedCheckpoint)
    words = str(caught.value).replace(str(path), "")
    assert "damaged" not in words
    return words


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("contents", "kind", "counts"),
    [
        (WEIGHTS, "a bare state dict", False),
        ({"model": WEIGHTS, "epoch": 3, "format": 1}, "torch.load(path)['model']", True),
        ({"net": WEIGHTS, "args": argparse.Namespace(training=1)}, "another training loop", False),
        (LIGHTNING, "a Lightning checkpoint", True),
        ({**LIGHTNING, "hparams": argparse.Namespace()}, "a Lightning checkpoint", True),
        (MODEL, "a pickled model", False),
    ],
)
def test_a_file_of_torchs_is_named(contents, kind, counts, zipped, tmp_path):
    torch.save(contents, tmp_path / "theirs.pt", _use_new_zipfile_serialization=zipped)
    words = words_for(tmp_path / "theirs.pt")
    assert kind in words
    assert ("start_at" in words) == counts


def test_hugging_faces_files_and_folder_are_named(tmp_path):
    pytest.importorskip("safetensors.torch").save_file(WEIGHTS, tmp_path / "model.safetensors")
    torch.save(WEIGHTS, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text("{}")
    assert "a safetensors file" in words_for(tmp_path / "model.safetensors")
    assert "Hugging Face" in words_for(tmp_path / "pytorch_model.bin")
    assert "from_pretrained" in words_for(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_model_is_named(tmp_path):
    torch.jit.save(torch.jit.trace(MODEL, torch.ones(3)), tmp_path / "theirs.pt")
    assert "torch.jit.load" in words_for(tmp_path / "theirs.pt")


def test_nothing_unsafe_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": WEIGHTS, "x": Marker()}, tmp_path / "theirs.pt")
    assert "not safe" in words_for(tmp_path / "theirs.pt")
    assert not (tmp_path / "ran").exists()


def test_a_run_passes_over_any_bad_file_under_its_own_names(tmp_path):
    torch.save(WEIGHTS, tmp_path / "step-00000001.pt")
    with pytest.raises(DamagedCheckpoint, match="no other to fall back on"):
        Checkpoints(tmp_path).latest()
