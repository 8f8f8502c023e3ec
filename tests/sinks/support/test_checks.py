import sys

import pytest

from trainbus import (
    TensorBoardLog,
)


def test_a_missing_package_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ImportError, match=r"\.\[tensorboard\]"):
        TensorBoardLog(tmp_path)
