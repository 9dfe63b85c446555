"""What the dashboard answers, read from a home whether or not its node is running."""

import time
from functools import cached_property
from http import HTTPStatus
from threading import Lock

from dgrpo.node.daemon.observing import last_status
from dgrpo.node.daemon.status import Status
from dgrpo.node.dashboard.charts import charts_of
from dgrpo.node.dashboard.health import Health, health_of
from dgrpo.node.dashboard.metrics import metrics_text
from dgrpo.node.dashboard.page import Page
from dgrpo.node.dashboard.server import Reply, Routes
from dgrpo.node.dashboard.timeline import Timeline
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.store.home import Home


class Site:
    def __init__(self, home: Home, *, starting: bool = False) -> None:
        self._home = home
        # A node that starts finds the status of its last run, which may have been killed in training.
        self._last_run = home.status_file.stat().st_mtime if starting and home.status_file.exists() else None
        # One page at a time. The health check and the metrics need no ledger, and do not wait for it.
        self._drawing = Lock()
        self._swarm = ""
        self._timeline = Timeline()
        self._charts, self._charted = charts_of({}, {}), ("", 0, 0)

    @property
    def routes(self) -> Routes:
        return {"/": self._page, "/health": self._health, "/metrics": self._metrics}

    def report(self) -> str:
        health, now = self._look()
        self._follow(now)
        return Page(live=False).html(health, now, self._timeline, self._charts, "")

    @cached_property
    def _live_page(self) -> Page:
        return Page(live=True)

    def _page(self) -> Reply:
        with self._drawing:
            (health, now), trouble = self._look(), ""
            try:
                self._follow(now)
            except (InputError, Halt) as error:
                trouble = str(error)
            html = self._live_page.html(health, now, self._timeline, self._charts, trouble)
        return Reply(html, "text/html; charset=utf-8", policy=self._live_page.policy)

    def _health(self) -> Reply:
        health, _ = self._look()
        status = HTTPStatus.OK if health.ok else HTTPStatus.SERVICE_UNAVAILABLE
        return Reply(health.model_dump_json() + "\n", "application/json", status)

    def _metrics(self) -> Reply:
        return Reply(metrics_text(*self._look()), "text/plain; version=0.0.4; charset=utf-8")

    def _look(self) -> tuple[Health, Status | None]:
        starting = Health(ok=False, phase="starting", reason="loading; the node's log says what it waits for")
        if awaits_first_status(self._home):
            return starting, None
        try:
            written = self._home.status_file.stat().st_mtime
            now = last_status(self._home)
        except (InputError, OSError) as error:
            return Health(ok=False, phase="unknown", reason=str(error)), None
        return starting if written == self._last_run else health_of(now, time.time() - written), now

    def _follow(self, now: Status | None) -> None:
        if now is None:
            return
        # The home may have been emptied and used again.
        if now.swarm_id != self._swarm:
            self._swarm, self._timeline = now.swarm_id, Timeline()
        try:
            self._timeline.read_on(self._home)
        finally:
            if (charted := (self._swarm, self._timeline.last_round, len(now.held_out))) != self._charted:
                self._charts, self._charted = charts_of(self._timeline.rounds, now.held_out), charted


def awaits_first_status(home: Home) -> bool:
    return home.folder.is_dir() and not home.status_file.exists() and home.is_running()
