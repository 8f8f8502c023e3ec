"""An image-to-text experiment in the style of R2Gen. Run it again to resume.

By default it reads out strips of handwritten digits. --annotation takes data in R2Gen's layout.
"""

import argparse

import torch
from captioning_parts import Captioner, language_scores, load_splits

from trainbus import (
    Backprop,
    EarlyStopping,
    Engine,
    Eval,
    Every,
    Monitor,
    ResultsTable,
    RunFolder,
    TorchScheduler,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--annotation", help="R2Gen's annotation.json")
parser.add_argument("--images", help="where its image paths start; default: images/ beside it")
parser.add_argument("--folder", default="runs/captioning")
parser.add_argument("--table", default="runs/captioning.csv")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--strips", type=int, default=6000, help="training strips of digits")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
loaders, words = load_splits(args.annotation, args.images, args.strips)
model = Captioner(words, photos=args.annotation is not None)


# The experiment.
def generate(batch: dict) -> list[dict]:
    texts = zip(batch["id"], model.generate(batch["image"]), batch["report"], strict=True)
    return [{"id": name, "text": text, "reference": truth} for name, text, truth in texts]


groups = [{"params": model.eyes.parameters(), "lr": 1e-3}, {"params": model.voice.parameters()}]
optimizer = torch.optim.Adam(groups, lr=2e-3, weight_decay=5e-5, amsgrad=True)
decay = TorchScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.3), Every(epochs=1))
val, test = (Monitor(f"{split}/BLEU_4", "max", ties="last") for split in ("val", "test"))
run = RunFolder(args.folder, best=[val], config=args)
table = ResultsTable(args.table, best=[val, test], extra={"seed": args.seed})
trainer = Engine(Backprop(model, optimizer, model.loss, clip_value=0.1), device="auto")
trainer.attach(run, table, decay, EarlyStopping(val, patience=4))
evals = {
    split: Eval(loaders[split], generate, language_scores, background=True)
    for split in ("val", "test")
}
trainer.fit(loaders["train"], epochs=args.epochs, evals=evals, resume=run.latest())
