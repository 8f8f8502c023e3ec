"""A run in a few lines of text, for `trainbus show` and `trainbus watch`."""

from sinks.reports.summary import Summary
from sinks.support.console import describe_best
from sinks.support.text import brief, pace, printable

MAX_CHANGES = 20


def overview(run: Summary, speed: float | None) -> list[tuple[str, str]]:
    """Each line's title and text."""
    reason, total = run.ending.get("reason", run.status), run.total_steps
    lines: list[tuple[str, object]] = [
        ("run", run.folder),
        ("status", reason if reason.startswith(run.status) else f"{run.status} ({reason})"),
        ("logged to", f"step {run.step:,}{f' of {total:,}' if total else ''}, epoch {run.epoch}"),
        ("speed", ", ".join(pace(speed, run.step, total)) if speed else ""),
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
