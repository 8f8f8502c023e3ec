"""Fine-tunes a Hugging Face language model on paragraphs of text. Run it again to resume."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

from trainbus import Backprop, Engine, Eval, Every, Mean, Monitor, RunFolder, WarmupCosine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's language reference")
parser.add_argument("--folder", default="runs/lm")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--eval-steps", type=int, default=10)
parser.add_argument("--held-out", type=int, default=48, help="paragraphs to validate on")
args = parser.parse_args()

torch.manual_seed(0)
text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
paragraphs = list(
    dict.fromkeys(" ".join(p.split()) for p in text.split("\n\n") if len(p.split()) > 12)
)
train, val = paragraphs[: -args.held_out], paragraphs[-args.held_out :]
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(args.model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def encode(texts: list[str]) -> BatchEncoding:
    batch = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def loss(batch: BatchEncoding) -> Mean:
    """Weighted by its tokens, so accumulation and validation equal one big batch."""
    return Mean(model(**batch).loss, (batch["labels"][:, 1:] != -100).sum())


evals = {"val": Eval(DataLoader(val, batch_size=8, collate_fn=encode), loss)}
run = RunFolder(
    args.folder, best=[Monitor("val/loss", "min")], config=args, keep=1, best_weights_only=True
)
trainer = Engine(Backprop(model, optimizer, loss, accumulate=2, clip_norm=1.0), device="auto")
trainer.attach(run, WarmupCosine(warmup_steps=args.steps // 10))
print(f"Perplexity of the pretrained model: {math.exp(trainer.evaluate(evals)['val/loss']):.1f}")
trainer.fit(
    DataLoader(train, batch_size=2, shuffle=True, collate_fn=encode),
    steps=args.steps,
    evals=evals,
    eval_every=Every(steps=args.eval_steps),
    resume=run.latest(),
)

if best := run.best():
    best.load_into(model)
    model.save_pretrained(run.path / "best")
    tokenizer.save_pretrained(run.path / "best")
    print(f"Perplexity of the best weights: {math.exp(best.metrics['val/loss']):.1f}")
    print(f"Load them with AutoModelForCausalLM.from_pretrained('{args.folder}/best')")
