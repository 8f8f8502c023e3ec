"""A run in a few lines of text, for `trainbus show` and `trainbus watch`."""

from datetime import timedelta

from sinks.reports.summary import Summary
from sinks.support.console import describe_best
from sinks.support.text import brief, printable

MAX_CHANGES = 20


def overview(run: Summary, speed: float | None) -> list[tuple[str, str]]:
    """Each line's title and text."""
    reason, total = run.ending.get("reason", run.status), run.total_steps
    lines: list[tuple[str, object]] = [
        ("run", run.folder),
        ("status", reason if reason.startswith(run.status) else f"{run.status} ({reason})"),
        ("logged to", f"step {run.step:,}{f' of {total:,}' if total else ''}, epoch {run.epoch}"),
        ("speed", _pace(run, speed) if speed else ""),
        ("last logged", brief(run.latest)),
        ("best", ", ".join(describe_best(name, row) for name, row in run.bests.items())),
        ("scores", brief(run.scores)),
        ("checkpoints", " ".join(path.name for path in run.checkpoints)),
        ("time", run.time if run.time.total else ""),
        ("", run.time.remedy),
        ("config", "  ".join(f"{name}={value}" for name, value in run.config.items())),
    ]
    lines += [("resumed", f"from step {step:,}: {words}") for step, words in run.resumes]
    if (earlier := len(run.changes) - MAX_CHANGES) > 0:
        lines.append(("changed", f"{earlier:,} times before these, which the journal has"))
    lines += [("changed", f"at step {n:,}: {text}") for n, _, text in run.changes[-MAX_CHANGES:]]
    return [(title, printable(value)) for title, value in lines if value]


def _pace(run: Summary, speed: float) -> str:
    words = f"{speed:,.0f} steps/s" if speed >= 10 else f"{speed:.2g} steps/s"
    if run.total_steps:
        words += f", {timedelta(seconds=round(max(run.total_steps - run.step, 0) / speed))} left"
    return words
