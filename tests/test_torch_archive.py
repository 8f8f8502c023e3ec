import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support import assert_same
from trainbus._common import torch_archive, torch_private

PLAIN = list(torch_archive._STORAGE_CLASSES)


def members(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        found = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {k: v for k, v in found.items() if k not in ("data.pkl", ".data/serialization_id")}


def both_ways(value, folder, mmap=False):
    torch_archive.save(value, ours := folder / "ours.pt")
    torch.save(value, theirs := folder / "theirs.pt")
    assert members(ours) == members(theirs)
    return [torch.load(path, weights_only=True, mmap=mmap) for path in (ours, theirs)]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    tensor = torch.randn(shape).mul(5).to(draw(st.sampled_from(PLAIN)))
    views = [tensor, tensor[1:], tensor.transpose(0, -1)] if shape else [tensor]
    return draw(st.sampled_from(views))


@given(st.lists(tensors(), max_size=5), st.booleans())
def test_plain_tensors_come_back_as_from_torch_save(tmp_path_factory, found, mmap):
    ours, theirs = both_ways({"all": found}, tmp_path_factory.mktemp("saved"), mmap)
    assert_same(ours, theirs)
    for one, other in zip(ours["all"], theirs["all"], strict=True):
        assert (one.stride(), one.storage_offset()) == (other.stride(), other.storage_offset())


def test_ties_views_and_other_values_are_kept_without_torch_save(tmp_path, monkeypatch):
    weight, state = torch.arange(6.0), nn.BatchNorm1d(2).state_dict()
    others = [torch.float16, torch.Size([2]), torch.device("cpu"), b"\xff", {1}, 1j, None]
    value = {"a": weight, "b": weight, "view": weight[2:], "state": state, "others": others}
    monkeypatch.delattr(torch, "save")
    torch_archive.save(value, tmp_path / "größe.pt")
    loaded = torch.load(tmp_path / "größe.pt", weights_only=True)
    assert_same(loaded, value)
    assert loaded["a"] is loaded["b"] and loaded["view"].data_ptr() == loaded["a"][2:].data_ptr()
    assert loaded["state"]._metadata == state._metadata
    assert loaded["a"]._backward_hooks == OrderedDict()
    assert loaded["a"]._backward_hooks is not loaded["view"]._backward_hooks


def with_a_note():
    tensor = torch.ones(2)
    tensor.note = 1
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch.ones(2, dtype=torch.complex64).conj().imag,
        lambda: torch.ones(2).to(torch.float8_e4m3fn),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, requires_grad=True),
        lambda: nn.Parameter(torch.ones(2)),
        with_a_note,
    ],
)
def test_other_tensors_are_left_to_torch(tmp_path, make):
    ours, theirs = both_ways([torch.zeros(1), make()], tmp_path)
    assert_same(ours, theirs)
    facts = [(type(t), t.requires_grad, t.is_neg(), vars(t)) for t in (ours[1], theirs[1])]
    assert facts[0] == facts[1]


def test_an_untested_torch_writes_its_own_files(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(torch_private, "IS_TESTED", False)
    monkeypatch.setattr(torch, "save", lambda *arguments: calls.append(arguments))
    torch_archive.save([1], tmp_path / "a.pt")
    assert calls == [([1], tmp_path / "a.pt")]
