"""What the dashboard answers, read from a home whether or not its node is running."""

import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from dgrpo.node.daemon.status import Status
from dgrpo.node.dashboard.health import Health, health_of
from dgrpo.node.dashboard.metrics import metrics_text
from dgrpo.node.dashboard.server import Reply, Routes
from dgrpo.node.errors import InputError
from dgrpo.node.store.home import Home


class Site:
    def __init__(self, home: Home, read_status: Callable[[Path], Status]) -> None:
        self._home = home
        self._read_status = read_status

    @property
    def routes(self) -> Routes:
        return {"/": self._health, "/health": self._health, "/metrics": self._metrics}

    def _health(self) -> Reply:
        health, _ = self._look()
        status = HTTPStatus.OK if health.ok else HTTPStatus.SERVICE_UNAVAILABLE
        return Reply(health.model_dump_json() + "\n", "application/json", status)

    def _metrics(self) -> Reply:
        return Reply(metrics_text(*self._look()), CONTENT_TYPE_PLAIN_0_0_4)

    def _look(self) -> tuple[Health, Status | None]:
        try:
            now = self._read_status(self._home.folder)
            return health_of(now, time.time() - self._home.status_file.stat().st_mtime), now
        except (InputError, OSError) as error:
            return Health(ok=False, phase="starting", reason=str(error)), None
