"""MLflow under `replay`: a tracking store that is no local file gives way to an empty one, which is thrown away."""

from __future__ import annotations

import os
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rewriter.plugin import Host, require

_IN_FILES = ("file", "sqlite")


def install(host: Host) -> None:
    if not host.is_replay:
        return
    # MLflow has no switch that turns tracking off, and a script may set the address in its code.
    from mlflow.store.tracking.file_store import FileStore
    from mlflow.tracking._tracking_service import registry, utils

    class StandIn(FileStore):
        def create_run(self, *args: Any, **kwargs: Any) -> Any:
            """A server would have drawn the run's name from its own `random`, and not from the script's."""
            state = random.getstate()
            try:
                return super().create_run(*args, **kwargs)
            finally:
                random.setstate(state)

    def get_store(original: Callable[..., Any], stores: Any, store_uri: Any = None, *args: Any, **kwargs: Any) -> Any:
        scheme, is_url, _ = str(utils._resolve_tracking_uri(store_uri)).partition("://")
        if scheme.partition("+")[0] in _IN_FILES or not (is_url or scheme.startswith("databricks")):
            return original(stores, store_uri, *args, **kwargs)
        if not stand_ins:
            os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
            folder, is_served = Path(tempfile.mkdtemp(), "mlruns"), scheme.startswith(("http", "databricks"))
            stand_ins.append((StandIn if is_served else FileStore)(str(folder)))
        return stand_ins[0]

    stand_ins: list[Any] = []
    require(utils, "_resolve_tracking_uri")
    host.wrap(registry.TrackingStoreRegistry, "get_store", get_store)
