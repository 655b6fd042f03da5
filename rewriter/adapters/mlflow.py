"""MLflow: a resumed script goes on in the same runs, and adds only the points that they lack.

A store may be shared and far away, so nothing in it is deleted or rolled back. Each run that the script creates gets a
tag by which a resume finds it. A checkpoint counts the points of each metric; those that the store has beyond that
count are from steps that will be done again, and are not logged a second time.
"""

from __future__ import annotations

import copy
import inspect
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import RunStatus
from mlflow.exceptions import MlflowException
from mlflow.tracking import fluent
from mlflow.tracking._tracking_service import registry, utils
from mlflow.tracking._tracking_service.client import TrackingServiceClient
from mlflow.utils import name_utils
from mlflow.utils.async_logging.run_operations import RunOperations
from mlflow.utils.file_utils import local_file_uri_to_path

from rewriter.plugin import Host, Recreated, debug, derive, require

TAG = "detrain.id"
_LOCAL_STORES = ("FileStore", "SqlAlchemyStore")

Label = int | str
"""A run that the script created goes by its number, and any other by its id."""


def install(host: Host) -> None:
    for name in ("mlflow.entities", "mlflow.tracking.fluent.ActiveRun"):  # The script may keep a run, and ask its id.
        host.register(name, None)
    host.register(MlflowClient, Recreated(lambda client: (MlflowClient, (client.tracking_uri,))))
    _leave_stores_alone(host)
    _spare_random(host)
    if not host.tracks_outputs or host.run_id is None:  # All that we write to a store starts below.
        return
    require(fluent, "_active_run_stack", "_last_active_run_id", "_active_experiment_id")
    require(name_utils, "_generate_random_name")
    runs = Runs(host)
    for name in ("create_experiment", "create_run", "set_terminated", "log_metric", "log_param", "log_batch"):
        host.wrap(TrackingServiceClient, name, _by_keyword(host, getattr(runs, name)))
    host.add_global_state("mlflow", runs.read, runs.write)
    host.observe(flush=runs.flush, restored=runs.report_params, abandoned=runs.abandoned)


def _spare_random(host: Host) -> None:
    """MLflow draws from the script's `random` when it tries a request again, and when a new id turns out too short."""

    def give_own(module: ModuleType) -> None:
        if getattr(module, "random", None) is random:
            host.patch(module, "random", random.SystemRandom())

    def new_id(original: Callable[[], int]) -> int:
        with host.patched(name_utils, "random", random.SystemRandom()):
            return original()

    for name in ("utils.rest_utils", "utils.request_utils", "store.tracking.sqlalchemy_store", "telemetry.client"):
        host.on_import(f"mlflow.{name}", give_own)
    host.on_import("mlflow.store.tracking.file_store", lambda m: host.wrap(m, "_generate_unique_integer_id", new_id))


def _leave_stores_alone(host: Host) -> None:
    require(utils, "_resolve_tracking_uri")
    seen: set[str] = set()

    def get_store(original: Callable[..., Any], stores: Any, store_uri: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (address := str(utils._resolve_tracking_uri(store_uri))) not in seen:
            seen.add(address)
            for path in _files_of(address):
                host.leave_alone(path)
        return original(stores, store_uri, *args, **kwargs)

    host.wrap(registry.TrackingStoreRegistry, "get_store", get_store)


def _files_of(address: str) -> list[str]:
    if address.startswith("sqlite") and (database := address.partition(":///")[2].partition("?")[0]):
        return [database + ending for ending in ("", "-journal", "-wal", "-shm")]
    is_local = address.startswith("file:") or not ("://" in address or address.startswith(("databricks", "sqlite")))
    return [local_file_uri_to_path(address)] if is_local else []


def _by_keyword(host: Host, method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a wrapper that calls `method(proceed, client, **arguments)`. `proceed` takes the arguments to replace."""

    def wrapper(original: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
        if host.run_id is None:  # A forked child.
            return original(client, *args, **kwargs)
        arguments = dict(list(inspect.signature(original).bind(client, *args, **kwargs).arguments.items())[1:])
        return method(lambda **changes: original(client, **arguments | changes), client, **arguments)

    return wrapper


class Runs:
    def __init__(self, host: Host) -> None:
        self._host, self._lock = host, threading.RLock()
        self._since = host.remember("first use of mlflow", int(time.time() * 1000))
        # What a checkpoint holds.
        self._created = 0
        self._points: dict[tuple[Label, str], int] = {}
        self._ended: dict[Label, str] = {}
        self._labels: dict[str, Label] = {}
        # What this process knows of the store.
        self._ids: dict[Label, str] = {}
        self._fresh: set[str] = set()
        """Runs that this process has created, so that no earlier one has written to them."""
        self._reopened: dict[str, tuple[Any, Any]] = {}
        """Runs that an earlier process created, each with its store and its `RunInfo` as it was found."""
        self._surplus: dict[tuple[str, str], Counter[int]] = {}
        self._last: dict[tuple[str, str], object] = {}
        self._old_params: dict[str, dict[str, str]] = {}
        self._changed_params: list[str] = []
        self._is_restored = False
        self._queued: dict[int, Any] = {}

    # The checkpoint

    def read(self) -> dict[str, Any]:
        active = [run.info for run in fluent._active_run_stack.get()]
        with self._lock:
            counts = {"created": self._created, "points": self._points, "ended": self._ended, "labels": self._labels}
            state: dict[str, Any] = {name: copy.copy(value) for name, value in counts.items()}
        state["active"] = [(self._label(info.run_id), info.experiment_id, info.run_name) for info in active]
        return state | {
            "tag": self._tag(),
            "last": fluent._last_active_run_id.get(),
            "experiment": fluent._active_experiment_id,
        }

    def write(self, state: dict[str, Any]) -> None:
        self.flush()
        self._surplus.clear()
        self._points, self._ended = dict(state["points"]), dict(state["ended"])
        self._labels |= state["labels"]
        stack = fluent._active_run_stack.get()
        present = {self._label(run.info.run_id): run for run in stack}
        stack[:] = [present.get(each[0]) or fluent.ActiveRun(self._activate(*each)) for each in state["active"]]
        self._created = state["created"]
        is_same_run = state["tag"] == self._tag() and not self._host.is_replay
        if is_same_run and any(self._ids.get(label) in self._fresh for label, _ in self._points):
            text = "MLflow's store no longer has this script's run, so a new one goes on from here, and lacks"
            self._host.warn("outputs", f"{text} the earlier steps")
        fluent._last_active_run_id.set(state["last"])
        if state["experiment"] and (stack or not fluent._active_experiment_id):
            fluent._active_experiment_id = _still_there(state["experiment"])
        for run_id, (store, info) in self._reopened.items():  # Set-up has reopened what a skipped step had ended.
            if status := self._ended.get(self._label(run_id)):
                store.update_run_info(run_id, RunStatus.from_string(status), info.end_time, None)

    def _activate(self, label: Label, experiment: str, name: str) -> Any:
        """Return a run that the loop had started before the checkpoint."""
        client = MlflowClient()
        if isinstance(label, str) or label in self._ids:
            return client.get_run(self._ids.get(label, str(label)))
        self._created = label - 1
        return client.create_run(_still_there(experiment), run_name=name)

    def flush(self) -> None:
        while self._queued:
            self._queued.popitem()[1].flush_async_logging()

    def abandoned(self) -> bool:
        """The script has joined the runs of another experiment. It leaves them as they were, and starts again."""
        for run_id, (store, info) in self._reopened.items():
            store.update_run_info(run_id, RunStatus.from_string(info.status), info.end_time, None)
        if self._reopened:
            fluent._active_run_stack.get().clear()
        return bool(self._reopened or self._fresh)

    # Experiments and runs

    def _label(self, run_id: str) -> Label:
        return self._labels.get(run_id, run_id)

    def _tag(self, *labels: object) -> str:
        return f"{derive(self._host.run_id, self._host.rank, *labels):032x}"

    def create_experiment(self, proceed: Any, client: Any, name: str, tags: Any = None, **_: Any) -> Any:
        found = client.get_experiment_by_name(name) if name else None
        if found and found.tags.get(TAG) == self._tag():
            return found.experiment_id
        return proceed(tags={**(tags or {}), TAG: self._tag()})

    def create_run(
        self, proceed: Any, client: Any, experiment_id: Any, tags: Any = None, run_name: Any = None, **_: Any
    ) -> Any:
        with self._lock:
            label = self._created = self._created + 1
        tag, store = self._tag(label), client.store
        if found := client.search_runs([experiment_id or "0"], f"tags.`{TAG}` = '{tag}'", max_results=1):
            info = found[0].info
            debug.log(f"MLflow's run {info.run_id} goes on")
            if not (run_name or (tags or {}).get("mlflow.runName")) and _is_local(store):
                name_utils._generate_random_name()  # It drew from the script's `random` the first time.
            self._reopened.setdefault(info.run_id, (store, info))
            store.update_run_info(info.run_id, RunStatus.RUNNING, None, None)
            run = client.get_run(info.run_id)
        else:
            run = proceed(tags={**(tags or {}), TAG: tag})
            self._fresh.add(run.info.run_id)
        self._labels[run.info.run_id], self._ids[label] = label, run.info.run_id
        return run

    def set_terminated(self, proceed: Any, client: Any, run_id: str, status: Any = None, **_: Any) -> Any:
        self._ended[self._label(run_id)] = status or "FINISHED"
        return proceed()

    # Metrics and parameters

    def log_metric(
        self, proceed: Any, client: Any, run_id: str, key: str, value: Any, synchronous: bool = True, **rest: Any
    ) -> Any:
        if self._is_new_point(client, run_id, key, rest.get("step") or 0, rest.get("timestamp"), value):
            return self._send(proceed, client, synchronous)
        return None if synchronous else RunOperations([])

    def log_param(
        self, proceed: Any, client: Any, run_id: str, key: str, value: Any, synchronous: bool = True, **_: Any
    ) -> Any:
        if self._is_new_param(client, run_id, key, str(value)):
            return self._send(proceed, client, synchronous)
        return value if synchronous else RunOperations([])

    def log_batch(self, proceed: Any, client: Any, run_id: str, synchronous: bool = True, **rest: Any) -> Any:
        points, params = rest.get("metrics", ()), rest.get("params", ())
        points = [p for p in points if self._is_new_point(client, run_id, p.key, p.step, p.timestamp, p.value)]
        params = [each for each in params if self._is_new_param(client, run_id, each.key, each.value)]
        sent = self._send(lambda: proceed(metrics=points, params=params), client, synchronous)
        return RunOperations([]) if sent is None and not synchronous else sent

    def _send(self, proceed: Callable[[], Any], client: Any, synchronous: bool) -> Any:
        if not synchronous:
            self._queued[id(client.store)] = client.store
        return proceed()

    def _is_new_point(self, client: Any, run_id: str, key: str, step: int, timestamp: Any, value: Any) -> bool:
        if not isinstance(key, str) or key.startswith("system/"):  # MLflow's monitor counts its own steps.
            return True
        with self._lock:
            label, point = self._label(run_id), (step, timestamp, repr(value))
            count = self._points.get((label, key), 0)
            if (run_id, key) not in self._surplus:
                history = [] if run_id in self._fresh else client.get_metric_history(run_id, key)
                ours = (each for each in history if isinstance(label, int) or each.timestamp >= self._since)
                steps = [each.step for each in sorted(ours, key=lambda each: each.timestamp)]
                self._surplus[run_id, key] = Counter(steps[count:])
            # A database keeps only one of two equal points from the same millisecond.
            if point != self._last.get((run_id, key)) or type(client.store).__name__ == "FileStore":
                self._points[label, key] = count + 1
            self._last[run_id, key] = point
            surplus = self._surplus[run_id, key]
            if not surplus[int(step)]:
                return True
            surplus[int(step)] -= 1
            return False

    def _is_new_param(self, client: Any, run_id: str, key: str, value: str) -> bool:
        """MLflow refuses a second value for a parameter, which would end the resume."""
        if run_id in self._fresh or isinstance(self._label(run_id), str):
            return True
        if run_id not in self._old_params:
            self._old_params[run_id] = dict(client.get_run(run_id).data.params)
        old = self._old_params[run_id].get(key)
        if old is not None and old != value:
            self._changed_params.append(key)
            if self._is_restored:
                self.report_params()
        return old is None

    def report_params(self) -> None:
        """Not before a restore: until then the run may turn out to be another."""
        self._is_restored = True
        while self._changed_params:
            key = self._changed_params.pop(0)
            self._host.say(f"MLflow keeps the first value of the parameter {key!r}, which is now logged with another")


def _still_there(experiment: str) -> str:
    """Return an experiment's id, or that of set-up's experiment if the store has lost this one."""
    if experiment != fluent._active_experiment_id:
        try:
            MlflowClient().get_experiment(experiment)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            debug.swallowed()
            return fluent._active_experiment_id or "0"
    return experiment


def _is_local(store: Any) -> bool:
    return any(base.__name__ in _LOCAL_STORES for base in type(store).__mro__)
