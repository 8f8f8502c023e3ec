"""The names of the files in a run folder."""

RECORD, LOG, REPORT = "run.json", "log.jsonl", "report.html"
JOURNAL, COMMANDS = "journal.jsonl", "commands"
COMPARISON = "comparison.html"
CHECKPOINTS, PREDICTIONS, MEDIA = "checkpoints", "predictions", "media"
LOCK = ".lock"
"""In a folder of checkpoints."""
