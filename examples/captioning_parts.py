"""The data, model and scores of captioning.py. None of it depends on the engine, but for Mean."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.functional.text import bleu_score, rouge_score

from trainbus import Mean

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PAD, START, END, UNKNOWN = range(4)
MAX_WORDS, WIDTH = 60, 96


def digit_strips(count: int) -> dict[str, list[dict]]:
    """Strips of three to six digits. No handwritten digit appears in two splits."""
    digits, chance = load_digits(), random.Random(0)
    images = torch.tensor(digits.images, dtype=torch.float32) / 16
    order = chance.sample(range(len(images)), len(images))
    pools = {"train": order[:1297], "val": order[1297:1547], "test": order[1547:]}
    splits: dict[str, list[dict]] = {name: [] for name in pools}
    for name, pool in pools.items():
        for number in range(count if name == "train" else max(count // 20, 1)):
            picks = chance.choices(pool, k=chance.randint(3, 6))
            strip = F.pad(torch.cat(list(images[picks]), 1), (0, 8 * (6 - len(picks))))
            report = " ".join(NUMBERS[digits.target[pick]] for pick in picks)
            splits[name].append({"id": f"{name}_{number}", "image": strip[None], "report": report})
    return splits


class Studies(torch.utils.data.Dataset):
    """One split of annotation.json. A study's first two images stand side by side."""

    def __init__(self, entries: list[dict], images: Path) -> None:
        self.entries, self.images = entries, images

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> dict:
        entry = self.entries[index]
        paths = (
            [entry["image_path"]] if isinstance(entry["image_path"], str) else entry["image_path"]
        )
        views = [Image.open(self.images / path).convert("L").resize((96, 96)) for path in paths[:2]]
        pixels = torch.tensor(np.hstack([views[0], views[-1]])) / 255
        return {"id": str(entry["id"]), "image": pixels[None], "report": entry["report"]}


def load_splits(annotation: str | None, images: str | None, strips: int) -> tuple[dict, list[str]]:
    """A loader for each split, and the vocabulary."""
    if annotation is None:
        entries = datasets = digit_strips(strips)
    else:
        entries = json.loads(Path(annotation).read_text(encoding="utf-8-sig"))
        root = Path(images) if images else Path(annotation).parent / "images"
        datasets = {name: Studies(entries[name], root) for name in ("train", "val", "test")}
        for entry in (entry for name in datasets for entry in entries[name]):
            entry["report"] = " ".join(re.findall(r"\w+|[.,]", entry["report"].lower()))
    counts = Counter(word for entry in entries["train"] for word in entry["report"].split())
    words = ["<pad>", "<start>", "<end>", "<unk>", *sorted(w for w, n in counts.items() if n >= 3)]
    loaders = {
        name: DataLoader(data, batch_size=32 if name == "train" else 150, shuffle=name == "train")
        for name, data in datasets.items()
    }
    return loaders, words


class Captioner(nn.Module):
    """A small CNN, and a transformer decoder that attends to its grid of features."""

    def __init__(self, words: list[str], photos: bool) -> None:
        super().__init__()
        self.words, self.numbers = words, {word: number for number, word in enumerate(words)}
        grid = (4, 8) if photos else (1, 6)
        layers: list[nn.Module] = []
        for before, after in ((1, 32), (32, 64), (64, WIDTH)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
            layers += [nn.MaxPool2d(2)]
        self.eyes = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(grid), nn.Flatten(2))
        layer = nn.TransformerDecoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.voice = nn.ModuleDict(
            {
                "places": nn.Embedding(grid[0] * grid[1], WIDTH),
                "turns": nn.Embedding(MAX_WORDS + 1, WIDTH),
                "words": nn.Embedding(len(words), WIDTH),
                "decoder": nn.TransformerDecoder(layer, 1),
                "head": nn.Linear(WIDTH, len(words)),
            }
        )

    def look(self, images: Tensor) -> Tensor:
        return self.eyes(images).transpose(1, 2) + self.voice.places.weight

    def forward(self, seen: Tensor, said: Tensor) -> Tensor:
        length = said.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=said.device)
        inputs = self.voice.words(said) + self.voice.turns.weight[:length]
        return self.voice.head(self.voice.decoder(inputs, seen, mask, tgt_is_causal=True))

    def loss(self, batch: dict) -> Mean:
        texts = [report.split()[:MAX_WORDS] for report in batch["report"]]
        rows = [
            torch.tensor([START, *(self.numbers.get(w, UNKNOWN) for w in t), END]) for t in texts
        ]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(batch["image"].device)
        logits = self(self.look(batch["image"]), tokens[:, :-1]).transpose(1, 2)
        loss = F.cross_entropy(logits, tokens[:, 1:], ignore_index=PAD)
        return Mean(loss, sum(len(text) + 1 for text in texts))

    def generate(self, images: Tensor) -> list[str]:
        seen, said = self.look(images), torch.full((len(images), 1), START, device=images.device)
        while said.shape[1] <= MAX_WORDS and not (said == END).any(1).all():
            logits = self(seen, said)[:, -1:]
            # Rare words all become <unk>, which is then the likeliest word. Say a real one instead.
            logits[..., [PAD, START, UNKNOWN] + [END] * (said.shape[1] == 1)] = -torch.inf
            said = torch.cat([said, logits.argmax(2)], 1)
        rows = [[*row, END] for row in said[:, 1:].tolist()]
        return [" ".join(self.words[n] for n in row[: row.index(END)]) for row in rows]


def language_scores(records: list[dict]) -> dict[str, Tensor]:
    texts, truths = [each["text"] for each in records], [[each["reference"]] for each in records]
    scores = {f"BLEU_{n}": bleu_score(texts, truths, n_gram=n) for n in (1, 2, 3, 4)}
    rouge = rouge_score(texts, truths, normalizer=str.lower, rouge_keys="rougeL")
    return scores | {"ROUGE_L": rouge["rougeL_fmeasure"]}
