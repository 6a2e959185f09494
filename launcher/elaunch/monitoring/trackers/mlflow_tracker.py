"""The launcher's run in MLflow. The server chooses a run's id, so a tag is used to find it."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from elaunch.monitoring.trackers.interface import STEP, MetricRow, RejectedError, TrackerJob
from elaunch.protocol.entries import EndState

_RUN_ID, _GENERATION = "elaunch/run_id", "elaunch/generation"
_DEFAULT_EXPERIMENT = "elaunch"
_STATUS: dict[EndState | None, str] = {"finished": "FINISHED", "failed": "FAILED"}
_LONGEST_KEY, _LONGEST_TEXT = 250, 5000


class MlflowTracker:
    def __init__(self, job: TrackerJob) -> None:
        self._job, self._id = job, ""
        self._client: Any = None

    def open(self) -> tuple[int, str]:
        job = self._job
        # With a database's URI, the constructor already connects.
        self._client = client = self._client or MlflowClient(job.destination)
        experiment = self._experiment()
        found = client.search_runs([experiment], f"tags.`{_RUN_ID}` = '{job.key}'")
        tags = {_RUN_ID: job.key}
        name = job.titled(job.name)
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=name)
        self._id = run.info.run_id
        client.set_tag(self._id, _GENERATION, job.generation)
        client.update_run(self._id, "RUNNING")
        self._log_settings(run.data.params, run.data.tags)
        return int(run.data.tags.get(STEP, 0)), f"MLflow run {self._id}"

    def log_stored(self, rows: Sequence[MetricRow]) -> None:
        # A request may be repeated after its answer was lost. The server then ignores the points
        # that it has, because their times are the journal's and so are the same.
        self._log(metrics=[metric for row in rows for metric in _metrics(row)])
        self.set_facts({STEP: str(max(row.step for row in rows))})

    def log_live(self, row: MetricRow) -> None:
        self._log(metrics=_metrics(row))

    def set_facts(self, facts: Mapping[str, str]) -> None:
        self._log(tags=[RunTag(_key(key), text[:_LONGEST_TEXT]) for key, text in facts.items()])

    def check(self) -> None:
        """Every request is answered before its call returns, so there is nothing to check."""

    def finish(self, state: EndState | None) -> None:
        # A head that was cut off may end after the head that replaced it has started.
        if self._client.get_run(self._id).data.tags.get(_GENERATION) == str(self._job.generation):
            self._client.set_terminated(self._id, _STATUS.get(state, "KILLED"))

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        name = name or _DEFAULT_EXPERIMENT
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _log_settings(self, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        """A parameter cannot be overwritten, so a later launch's value goes in a tag."""
        given = {_key(key): str(it)[:_LONGEST_TEXT] for key, it in self._job.settings.items()}
        self._log(params=[Param(key, it) for key, it in given.items() if key not in params])
        self.set_facts(
            {
                tag: value
                for key, value in given.items()
                if (tag := f"elaunch/changed/{key}") in tags or params.get(key, value) != value
            }
        )

    def _log(self, **entities: Any) -> None:
        try:
            self._client.log_batch(self._id, synchronous=True, **entities)
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":
                raise RejectedError(error.message) from None
            raise


def _metrics(row: MetricRow) -> list[Metric]:
    time = round(row.time * 1000)
    return [Metric(_key(name), value, time, row.step) for name, value in row.values.items()]


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one key that is not a plain relative path."""
    parts = re.sub(r"[^\w/.: -]", "_", name)[: _LONGEST_KEY - 1].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)[:_LONGEST_KEY]
