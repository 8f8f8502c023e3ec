"""Rows, the config and logged media, in MLflow."""

import itertools
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from engine import Logged, RunEnd
from sinks.support import checks, pictures
from sinks.support.text import to_json
from sinks.trackers.tracker import Points, Tracker

KEY_TAG = "trainbus.run"
MAX_BATCH, MAX_PARAMS, MAX_PARAM_LENGTH = 1000, 100, 6000
"""MLflow's limits on one call."""


class MlflowLog(Tracker):
    """Logs to one MLflow run, across kills and resumes. It needs the `mlflow` extra.

    It never makes that run the active one. The attribute `run_id` has its id, once it is open.

    Args:
        experiment: The experiment's name. It is made if need be.
        tracking_uri: The server or store. By default, MLflow's own setting.
        run_name: The name of a new run.
        config: Parameters, besides the `config` of a `RunFolder`.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`. By default
            a failing tracker only warns.

    Example:
        >>> from sinks import MlflowLog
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
        mlflow = checks.optional("mlflow", "mlflow")
        super().__init__(mlflow.MlflowClient, config, **options)
        self._entities = checks.optional("mlflow.entities", "mlflow")
        with checks.keeping_random_state():  # This imports the store, and may set it up.
            self._client = mlflow.MlflowClient(tracking_uri)
        self._experiment, self._run_name = experiment, run_name
        self.run_id: str | None = None

    def _open(self, key: str, config: dict[str, Any]) -> dict[str, int]:
        client = self._client
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        runs = client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}'")
        run = (
            runs[0] if runs else client.create_run(experiment, None, {KEY_TAG: key}, self._run_name)
        )
        self.run_id = run.info.run_id
        client.update_run(self.run_id, status="RUNNING")
        # MLflow refuses to change a parameter, so a later value goes into a tag.
        params = dict(_flat(config))
        new = [self._entities.Param(k, v) for k, v in params.items() if k not in run.data.params]
        for start in range(0, len(new), MAX_PARAMS):
            client.log_batch(self.run_id, params=new[start : start + MAX_PARAMS])
        for name, value in params.items():
            if run.data.params.get(name, value) != value:
                client.set_tag(self.run_id, f"resumed_with.{name}", value)
        histories = (client.get_metric_history(self.run_id, name) for name in run.data.metrics)
        self._last_steps = {each[0].key: max(point.step for point in each) for each in histories}
        return {}

    def _send(self, points: Points) -> None:
        now = round(time.time() * 1000)
        metrics = (
            self._entities.Metric(_key(name), value, now, step)
            for step, values in points
            for name, value in values.items()
            if step > self._last_steps.get(_key(name), -1)
        )
        while batch := list(itertools.islice(metrics, MAX_BATCH)):
            self._client.log_batch(self.run_id, metrics=batch)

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
        status = (
            "FAILED" if event.failed or event.ruined else "FINISHED" if event.final else "KILLED"
        )
        self._client.set_terminated(self.run_id, status)


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and none that reads as another path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield _key(prefix + name), str(value)[:MAX_PARAM_LENGTH]
