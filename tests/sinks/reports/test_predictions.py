import json
import math

import numpy as np
import pytest
import torch

from trainbus import (
    Engine,
    Eval,
    Predictions,
)


def test_predictions_keep_ids_and_text(tmp_path):
    texts = ["心脏大小正常", "قلب", '🫁\n"', "\udc80"]
    records = [
        {"id": torch.tensor(i), "n": np.arange(2), "p": math.nan, "text": t}
        for i, t in enumerate(texts * 150)
    ]
    Engine(float).attach(Predictions(tmp_path / "{split}/{step:03d}.json")).fit(
        [0], epochs=1, evals={"..": Eval([records], list)}
    )
    assert json.loads((tmp_path / "%2E./001.json").read_bytes()) == [
        {"id": i, "n": [0, 1], "p": "nan", "text": text} for i, text in enumerate(texts * 150)
    ]
    with pytest.raises(ValueError, match="may use"):
        Predictions("{name}.json")
