"""Rows, the config and logged media, in MLflow."""

import itertools
import json
import re
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainbus._common.text import flattened, to_json
from trainbus.engine import Logged, RunEnd, RunStart
from trainbus.sinks.support import packages, pictures
from trainbus.sinks.trackers.tracker import Points, Tracker, has_gone_wrong

KEY_TAG, ROLLBACKS_TAG, COPY_TAG = "trainbus.run", "trainbus.rollbacks", "trainbus.copy_of"
MAX_BATCH, MAX_PARAMS, MAX_PARAM_LENGTH = 1000, 100, 6000
"""MLflow's limits on one call."""


class MlflowLog(Tracker):
    """Logs to one MLflow run, across kills and resumes. It needs the `mlflow` extra.

    It never makes that run the active one. The attribute `run_id` has its id, once it is open.

    Args:
        experiment: The experiment's name. It is made if need be.
        tracking_uri: The server or store. By default, MLflow's own setting.
        run_name: The name of a new run. By default, that of the `RunFolder`'s folder.
        config: Parameters, besides the `config` of a `RunFolder`.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`. By default
            a failing tracker only warns.

    Example:
        >>> from trainbus import MlflowLog
        >>> log = MlflowLog("digits", tracking_uri="sqlite:///mlflow.db")
        >>> result = trainer.attach(log).fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        experiment: str = "Default",
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        mlflow = packages.optional("mlflow", "mlflow")
        super().__init__(mlflow.MlflowClient, config, **options)
        self._entities = packages.optional("mlflow.entities", "mlflow")
        with packages.keeping_random_state():  # This imports the store, and may set it up.
            self._client = mlflow.MlflowClient(tracking_uri)
        self._experiment, self._run_name = experiment, run_name
        self.run_id: str | None = None

    def _open(self, key: str, config: dict[str, Any]) -> dict[str, int]:
        client = self._client
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        firsts = [x.details["first"] for x in self._start.journal if x.kind == "rollback"]
        tags = {KEY_TAG: key, ROLLBACKS_TAG: str(len(firsts))}
        runs = client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}'")
        run = max(runs, key=_rollbacks_in, default=None)
        run = run or client.create_run(
            experiment, None, tags, self._run_name or self._folder_name()
        )
        if new_firsts := firsts[_rollbacks_in(run) :]:
            run = self._cut_back(run, min(new_firsts), tags)
        runs = [*runs, *client.search_runs([experiment], f"tags.`{COPY_TAG}` = '{key}'")]
        for other in {each.info.run_id for each in runs} - {run.info.run_id}:
            client.delete_run(other)  # It has been replaced, or is half a copy.
        self.run_id = run.info.run_id
        client.update_run(self.run_id, status="RUNNING")
        # MLflow refuses to change a parameter, so a later value goes into a tag.
        params = {_key(name): str(value)[:MAX_PARAM_LENGTH] for name, value in flattened(config)}
        self._log_params(self.run_id, {k: v for k, v in params.items() if k not in run.data.params})
        for name, value in params.items():
            if run.data.params.get(name, value) != value:
                client.set_tag(self.run_id, f"resumed_with.{name}", value)
        self._last_steps = {each.key: each.step for each in run.data.to_proto().metrics}
        return {}

    def _log_params(self, run_id: str | None, params: Mapping[str, str]) -> None:
        new = [self._entities.Param(name, value) for name, value in params.items()]
        for start in range(0, len(new), MAX_PARAMS):
            self._client.log_batch(run_id, params=new[start : start + MAX_PARAMS])

    async def on_run_start(self, event: RunStart) -> None:
        self._scalars = None  # Also after a roll-back, since opening the run cuts it back.
        await super().on_run_start(event)

    def _has_bad_steps(self, first: int) -> None:
        """Do not warn, since `_cut_back` removes the bad steps."""

    def _cut_back(self, run: Any, first: int, tags: dict[str, str]) -> Any:
        """Replace a run that has rolled-back steps by a copy, since MLflow deletes no value."""
        client, info, run_id = self._client, run.info, run.info.run_id
        points = [p for name in run.data.metrics for p in client.get_metric_history(run_id, name)]
        if any(point.step >= first for point in points):
            theirs = {k: v for k, v in run.data.tags.items() if k != KEY_TAG}
            theirs[COPY_TAG] = tags[KEY_TAG]
            copy = client.create_run(info.experiment_id, info.start_time, theirs).info.run_id
            self._log_params(copy, run.data.params)
            kept = (point for point in points if point.step < first)
            make = self._entities.Metric
            self._log(copy, (make(p.key, p.value, p.timestamp, p.step) for p in kept))
            with tempfile.TemporaryDirectory() as folder:
                if client.list_artifacts(run_id):
                    client.download_artifacts(run_id, "", folder)
                for path in Path(folder).rglob("step-*.*"):
                    if path.stem[5:].isdigit() and int(path.stem[5:]) >= first:
                        path.unlink()
                client.log_artifacts(copy, folder)
            run_id = copy
        for name in (ROLLBACKS_TAG, KEY_TAG):  # The key comes last, and makes a copy the run.
            client.set_tag(run_id, name, tags[name])
        return client.get_run(run_id)

    def _send(self, points: Points) -> None:
        now = round(time.time() * 1000)
        metrics = (
            self._entities.Metric(_key(name), value, now, step)
            for step, values in points
            for name, value in values.items()
            if step > self._last_steps.get(_key(name), -1)
        )
        self._log(self.run_id, metrics)

    def _log(self, run_id: str | None, metrics: Iterable[Any]) -> None:
        rest = iter(metrics)
        while batch := list(itertools.islice(rest, MAX_BATCH)):
            self._client.log_batch(run_id, metrics=batch)

    def _send_media(self, event: Logged) -> None:
        def path(name: str, suffix: str) -> str:
            return f"{_key(name)}/step-{event.step:08d}.{suffix}"

        for name, image in event.images.items():
            self._client.log_image(self.run_id, pictures.to_pil(image), path(name, "png"))
        for name, text in event.text.items():
            self._client.log_text(self.run_id, text, path(name, "txt"))
        for name, table in event.tables.items():
            columns = pictures.columns_of(table)
            data = [[row.get(column) for column in columns] for row in table]
            split_form = json.loads(to_json({"columns": columns, "data": data}))
            self._client.log_dict(self.run_id, split_form, path(name, "json"))

    def _close(self, event: RunEnd) -> None:
        status = "FAILED" if has_gone_wrong(event) else "FINISHED" if event.final else "KILLED"
        self._client.set_terminated(self.run_id, status)


def _rollbacks_in(run: Any) -> int:
    """How many of the journal's roll-backs have already been cut out of an MLflow run."""
    return int(run.data.tags.get(ROLLBACKS_TAG, 0))


def _key(name: str) -> str:
    """Make a name safe for MLflow, which allows few characters and nothing like `..`."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]
