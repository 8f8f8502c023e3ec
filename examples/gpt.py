"""A small GPT on random windows of bytes, with Muon, AdamW and a weight average. It resumes."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from trainbus import (
    Backprop,
    Draws,
    Engine,
    Eval,
    Every,
    Log,
    Monitor,
    RunFolder,
    Schedule,
    Throughput,
    ValEnd,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/gpt")
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

torch.manual_seed(0)
text = " ".join(" ".join(dict.fromkeys(topics.values())).split())  # Python's language reference.
data = torch.tensor(list(text.encode()))
train, val = data[:-8192].unfold(0, 64, 1), data[-8192:].view(-1, 32, 64)
sizes = {"n_positions": 64, "n_embd": 96, "n_layer": 2, "n_head": 4}
model = GPT2LMHeadModel(
    GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, pad_token_id=1, **sizes)
)
matrices = [each for each in model.transformer.h.parameters() if each.ndim == 2]
others = [each for each in model.parameters() if all(each is not other for other in matrices)]
optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=3e-3)]


def loss(ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids).loss


def continuation(prompt: torch.Tensor) -> list[dict]:
    ids = model.generate(prompt, max_length=64, do_sample=True, temperature=0.7)
    return [{"text": bytes(ids[0].tolist()).decode(errors="replace")}]


# The trainbus part.
every = Every(steps=max(args.steps // 4, 1))
run = RunFolder(args.folder, best=Monitor("val/loss", "min"), config=args, save_every=every)
trainer = Engine(Backprop(model, optimizers, loss, clip_norm=1.0, ema=0.98), device="auto")
trainer.attach(run, Throughput(), Schedule(lambda done: min((done + 1) / 20, 1.0)))
trainer.on(ValEnd)(lambda event: Log({"sample": event.records["sample"][0]["text"]}))
evals = {"val": Eval(val, loss), "sample": Eval([torch.tensor([list(b"The ")])], continuation)}
windows = Draws(lambda: train[torch.randint(len(train), (16,))])
result = trainer.fit(windows, steps=args.steps, evals=evals, eval_every=every, resume=run.latest())
print(f"{result.best['val/loss'].value / math.log(2):.2f} bits a byte on held-out text")
