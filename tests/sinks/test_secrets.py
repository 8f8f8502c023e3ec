import argparse
import dataclasses
import json
import sys

import pytest

from tests.support import At, job
from trainbus import RunFolder
from trainbus._common.masking import masked, masked_command
from trainbus._common.text import to_json
from trainbus.sinks import cli
from trainbus.sinks.trackers.tracker import Tracker

X = "made-up-value"


@dataclasses.dataclass
class Login:
    user: str
    password: str


@pytest.mark.parametrize(
    "given",
    [
        *({name: X} for name in ("token", "hfToken", "HF_TOKEN", "APIKey", "db.password")),
        *({name: X} for name in ("AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "wandb_key", "token2")),
        {"api_key_openai": X, "mistral_key": f"{X}-123"},
        {"credentials": {"a": [{"b": X}]}},
        {"wandb": {"key": X}, "api_keys": [X, X]},
        {"a": [Login("me", X), argparse.Namespace(api_keys=[X, X], auth={"a": X})]},
        {"headers": {"Authorization": f"Bearer {X}"}, "dsn": f"host=a password={X} port=1"},
        f"postgresql://me:a/b@{X}@db:5432/train",
        f"https://{X}@example.invalid/a.git",
        f"https://example.invalid/a?sv=1&sig={X}&X-Amz-Signature={X}&access_token={X}",
        f"Command '['login', '--token', '{X}']' failed with {{'Authorization': 'Bearer {X}'}}",
        ["--hf-token", X, f"--token=a {X}", f"+db.password={X}", f"HF_TOKEN={X}"],
        ["--api-keys", X, X, "--opts", f'{{"secret": "{X}"}}', "--env", f"A=1,HF_TOKEN={X}"],
    ],
)
def test_a_secret_is_masked_alike_before_and_after_it_is_stored(given):
    stored = json.loads(to_json(masked(given)))
    assert X not in str(stored)
    assert stored == masked(stored) == masked(json.loads(to_json(given)))


def test_ordinary_settings_stay():
    config = {"tokens": 5, "tokenizer": "gpt2", "pad_token": "PAD", "eos_token_id": 2}
    config |= {"sort_key": "length", "key_dim": 8, "use_auth_token": True, "hf_token": None}
    config |= {"special_tokens": ["<a>"], "data": "http://host:80/a@b", "key": "val/top1"}
    config |= {"tokenizer_args": {"token_type": "bpe"}, "forward_pass": "fast", "size": (1, 2)}
    config |= {"x_key": "image", "cls_pw": 1.0, "max_tokens": "1000000000000000"}
    assert masked(config) == config
    command = "python a.py --max-tokens 9 --use-auth-token --lr 1 --pad_token=x 'b c'"
    assert masked_command(command) == command


def train(folder, epochs, config, *more):
    run, files = job(), RunFolder(folder, config=config)
    run.trainer.attach(files, *more).fit(run.data, epochs=epochs, resume=files.latest())


def leaks(folder):
    return [x.name for x in folder.rglob("*") if x.is_file() and X.encode() in x.read_bytes()]


def test_a_known_secret_is_masked_where_it_has_no_name(tmp_path, monkeypatch):
    def fail():
        raise ValueError(f"{X} was refused")

    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "-t", X])
    with pytest.raises(ValueError):
        train(tmp_path, 1, {"token": X}, At(2, fail))
    assert not leaks(tmp_path) and "*** was refused" in (tmp_path / "run.json").read_text()


def test_an_earlier_releases_secrets_are_not_shown_kept_or_taken_for_a_change(tmp_path, capsys):
    config, path = {"token": X, "db": f"sql://me:{X}@db"}, tmp_path / "run.json"
    train(tmp_path, 1, config)
    record = json.loads(path.read_text())
    record["attempts"][0] |= {"config": config, "command": f"python a.py --token {X}"}
    text = f"config: token goes from 'a' to '{X}'; lr goes from 1 to 2"
    record["changes"] = [{"number": 1, "step": 1, "kind": "config", "text": text, "details": {}}]
    path.write_text(json.dumps(record))
    assert cli.main(["show", str(tmp_path)]) == 0
    assert X not in (said := capsys.readouterr().out) and "lr goes from 1 to 2" in said
    train(tmp_path, 2, config)
    assert not leaks(tmp_path) and "changes" not in json.loads(path.read_text())


def test_a_tracker_gets_no_secret_from_its_own_config_or_from_a_subscriber():
    class Board(Tracker):
        def _open(self, key, config):
            seen.update(config)
            return {}

        def _send(self, points):
            pass

        _close = _send

    class Offers:
        def __init__(self):
            self.run_config = {"apiKey": X}

        def on_run_start(self, event):
            pass

    seen, run = {}, job()
    run.trainer.attach(Offers(), Board(Board, {"token": X, "lr": 1})).fit(run.data, steps=1)
    assert seen == {"apiKey": "***", "token": "***", "lr": 1}
