"""Fine-tunes a language model with LoRA, and saves the adapter. Run it again to resume."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainbus import Backprop, Engine, Eval, Every, Monitor, RunFolder, WarmupCosine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--folder", default="runs/lora")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
text = " ".join(" ".join(dict.fromkeys(topics.values())).split())  # Python's language reference.
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
windows = tokens.unfold(0, 64, 64)
train, val = DataLoader(windows[:-16], 4, shuffle=True), DataLoader(windows[-16:], 8)
adapter = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), adapter).train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-3)


def loss(ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids).loss


# The trainbus part.
run = RunFolder(args.folder, best=Monitor("val/loss", "min"), config=args, frozen="once")
trainer = Engine(Backprop(model, optimizer, loss, clip_norm=1.0), device="auto")
trainer.attach(run, WarmupCosine(warmup_steps=args.steps // 10))
evals = {"val": Eval(val, loss, every=Every(steps=max(args.steps // 3, 1)))}
result = trainer.fit(train, steps=args.steps, evals=evals, eval_first=True, resume=run.latest())
run.best().load_into(model)
model.save_pretrained(run.path / "adapter")
print(f"Perplexity {math.exp(result.best['val/loss'].value):.1f}, with {run.path / 'adapter'}")
