"""The examples and benchmarks, run small, and the installed package."""

import json
import re

import numpy as np
import pytest
import torch

from tests.support import ROOT, assert_same, python, torchrun
from trainbus import RunFolder

EXAMPLES = ROOT / "examples"
pytest.importorskip("sklearn")
pytestmark = pytest.mark.slow


def test_digits_learns_stops_early_and_then_says_that_it_is_finished(tmp_path):
    first, again = (python(EXAMPLES / "digits.py", cwd=tmp_path).stdout for _ in range(2))
    assert "early stop" in first
    assert float(re.search(r"best weights: ([\d.]+)%", first)[1]) >= 97
    assert "already ended" in again and "choose another folder" in again


def test_captioning_learns_on_strips(tmp_path):
    python(EXAMPLES / "captioning.py", "--epochs=2", "--strips=2000", cwd=tmp_path)
    assert RunFolder(tmp_path / "runs/captioning").best().metrics["val/BLEU_4"] > 0.5
    assert len((tmp_path / "runs/captioning.csv").read_text().splitlines()) == 3


def test_captioning_reads_r2gens_layout(tmp_path):
    from PIL import Image

    (tmp_path / "images").mkdir()
    Image.fromarray(np.eye(50, dtype=np.uint8) * 255).save(tmp_path / "images/a.png")
    studies = [
        {"id": f"CXR{n}", "image_path": ["a.png"] * n, "report": f"Rare{n} rarer{n} lungs."}
        for n in (1, 2, 3)
    ]
    (tmp_path / "annotation.json").write_text(
        json.dumps(dict.fromkeys(("train", "val", "test"), studies))
    )
    python(EXAMPLES / "captioning.py", "--epochs=1", "--annotation=annotation.json", cwd=tmp_path)
    records = json.loads(
        (tmp_path / "runs/captioning/predictions/test-epoch1-step1.json").read_text()
    )
    assert [(r["id"], r["reference"]) for r in records] == [
        (f"CXR{n}", f"rare{n} rarer{n} lungs .") for n in (1, 2, 3)
    ]
    assert all(r["text"] and "<" not in r["text"] for r in records)


def test_the_language_model_heals_and_resumes_to_the_clean_runs_bits(tmp_path):
    said = python(EXAMPLES / "healing.py", cwd=tmp_path).stdout
    assert said.count("rolled back") == 3 and "kill -9" in said and "clean run's bits" in said
    assert "To blame, by dataset index" in said


def test_the_gan_resumes_exactly(tmp_path):
    for folder, epochs in (("a", 4), ("b", 2), ("b", 4)):
        python(EXAMPLES / "gan.py", f"--folder={tmp_path / folder}", f"--epochs={epochs}")
    whole, resumed = (RunFolder(tmp_path / folder).latest().load() for folder in "ab")
    for part in ("state", "metrics"):  # Only one log has the score that ended the shorter run.
        assert_same(whole[part], resumed[part])


@pytest.fixture
def transformers(tmp_path):
    """The library, with a tiny GPT-2 in the folder `tiny`."""
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    try:
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "tiny")
        config = transformers.AutoConfig.from_pretrained(name, n_layer=1, n_embd=12)
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "tiny")
    return transformers


def test_the_lora_adapter_loads_in_plain_peft(transformers, tmp_path):
    peft = pytest.importorskip("peft")
    python(EXAMPLES / "lora.py", "--model=tiny", "--steps=6", cwd=tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tiny")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "runs/lora/adapter")
    best = RunFolder(tmp_path / "runs/lora").best()
    assert best.step > 0
    assert_same(model.state_dict(), best.load()["state"]["model"])


def test_the_sweep_prunes_and_finds_a_good_model(tmp_path):
    pytest.importorskip("optuna")
    said = python(EXAMPLES / "sweep.py", "--trials=8", cwd=tmp_path).stdout
    assert float(re.search(r"accuracy ([\d.]+)%", said)[1]) > 95
    assert int(re.search(r"(\d) of 8 trials were pruned", said)[1]) > 0


def test_the_small_gpt_learns_and_reports_its_samples(tmp_path):
    pytest.importorskip("transformers")
    said = python(EXAMPLES / "gpt.py", "--steps=60", cwd=tmp_path).stdout
    assert float(re.search(r"([\d.]+) bits a byte", said)[1]) < 7
    assert (tmp_path / "runs/gpt/report.html").read_text().count('{"text":"The ') == 4


def test_the_fine_tuned_model_loads_in_plain_transformers(transformers, tmp_path):
    options = ["--model=tiny", "--steps=4", "--eval-steps=2", "--held-out=4"]
    python(EXAMPLES / "finetune_lm.py", *options, cwd=tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "runs/lm/best")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(model.state_dict(), RunFolder(tmp_path / "runs/lm").best().load()["state"]["model"])


@pytest.mark.parametrize("flags", [[], ["--shard"]], ids=["DDP", "FSDP2"])
def test_the_torchrun_example(flags, tmp_path):
    torchrun(2, EXAMPLES / "distributed.py", "--epochs=5", f"--folder={tmp_path}", *flags)
    assert RunFolder(tmp_path).best().metrics["val/acc"] > 0.7
    assert bool(list(tmp_path.rglob("*.distcp"))) == bool(flags)


def test_the_torchrun_example_moves_between_numbers_of_ranks(tmp_path):
    said = python(
        EXAMPLES / "distributed.py", "--tour", "--epochs=2", f"--folder={tmp_path}"
    ).stdout
    unbroken, moved = re.findall(r"hash is (\w+)", said)
    assert unbroken == moved and said.count("kill -9") == 2


def test_the_benchmarks_do_the_same_work(tmp_path):
    python("-m", "benchmarks", "all", "--quick", "--out", tmp_path, cwd=ROOT)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["setup"]["torch"].startswith(torch.__version__[:4])
    verdicts = {(row["contender"], row.get("same work")) for row in results["peers"]}
    ran = {name for name, verdict in verdicts if verdict != "missing"}
    assert ran >= {"bare loop", "by hand", "trainbus", "Ignite"}
    assert {verdict for name, verdict in verdicts if name in ran - {"bare loop"}} == {"yes"}
    assert (tmp_path / "throughput.png").exists()


def test_a_short_soak():
    assert "Every run ended" in python("-m", "benchmarks.soak", "--faults=10", cwd=ROOT).stdout


def test_a_forgotten_metric_is_filled_in_and_diff_finds_the_edited_label(tmp_path):
    said = python(EXAMPLES / "recording.py", cwd=tmp_path).stdout
    assert float(re.search(r"step 180: val/acc ([\d.]+)", said)[1]) > 0.85
    assert "They part at step" in said and "Its samples differ" in said
