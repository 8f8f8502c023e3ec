"""An Optuna sweep on handwritten digits, in which hopeless trials are pruned."""

import argparse

import optuna
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from trainbus import Backprop, Engine, Eval, Monitor, RunFolder, Stop, ValEnd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/sweep")
parser.add_argument("--trials", type=int, default=20)
args = parser.parse_args()

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
train, val = random_split(TensorDataset(pixels.float() / 16, labels), [0.8, 0.2])
train, val = DataLoader(train, 64, shuffle=True), DataLoader(val, 512)


def objective(trial: optuna.Trial) -> float:
    torch.manual_seed(trial.number)
    width = trial.suggest_int("width", 8, 256, log=True)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.AdamW(model.parameters(), trial.suggest_float("lr", 1e-4, 1, log=True))

    # The trainbus part.
    folder, acc = f"{args.folder}/trial-{trial.number}", Monitor("val/acc", "max")
    run = RunFolder(folder, best=acc, config=trial.params, progress=False, report=False)
    trainer = Engine(Backprop(model, optimizer, lambda b: F.cross_entropy(model(b[0]), b[1])))

    @trainer.attach(run).on(ValEnd)
    def prune(event: ValEnd) -> Stop | None:
        trial.report(event.metrics["val/acc"], event.epoch)
        return Stop("pruned") if trial.should_prune() else None

    evals = {"val": Eval(val, lambda b: {"acc": model(b[0]).argmax(1) == b[1]})}
    result = trainer.fit(train, epochs=15, evals=evals)
    if result.reason == "pruned":
        raise optuna.TrialPruned
    return result.best["val/acc"].value


optuna.logging.set_verbosity(optuna.logging.WARNING)
pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2)
study = optuna.create_study(
    direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner
)
study.optimize(objective, n_trials=args.trials)
pruned = sum(each.state == optuna.trial.TrialState.PRUNED for each in study.trials)
print(f"Best accuracy {study.best_value:.1%}, with {study.best_params}.")
print(f"{pruned} of {args.trials} trials were pruned. See: trainbus compare {args.folder}")
