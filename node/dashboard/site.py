"""Answers the dashboard's routes from a home, whether or not its node is running."""

import asyncio
import math
import re
import time
from functools import cached_property
from http import HTTPStatus

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from dgrpo.node.daemon.observing import LOADING, last_status
from dgrpo.node.daemon.status import Status
from dgrpo.node.dashboard.charts import charts_of
from dgrpo.node.dashboard.health import Health, health_of
from dgrpo.node.dashboard.metrics import metrics_text
from dgrpo.node.dashboard.page import Page
from dgrpo.node.dashboard.server import POLICY_HEADER
from dgrpo.node.dashboard.timeline import Timeline
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.store.home import Home

# An open page asks with this header for its reply to be held back that many seconds, or until the node ends.
# So it always has a request open, and gets the last state even in a tab whose timers the browser has slowed.
_WAIT = re.compile(r"wait=(\d{1,2})", re.ASCII)
LONGEST_WAIT = 20
# On closing: how long after its last reply a page may still ask again, and how long pages are waited for.
TURNAROUND_SECONDS, CLOSING_SECONDS = 1.0, 5.0
_LOOK_EVERY = 0.1


class Site:
    """The page, `/health` and `/metrics` of one home."""

    def __init__(self, home: Home) -> None:
        self._home = home
        # Page requests queue here without taking a thread, so they cannot keep /health waiting for one.
        self._page_lock = asyncio.Lock()
        self._swarm = ""
        self._timeline = Timeline()
        self._charts = charts_of({}, {})
        self._charts_key: object = None
        self._has_ended = False
        # The requests of open pages that are being held, and when one last got a state other than the last.
        self._held = 0
        self._answered_at = -math.inf

    @property
    def routes(self) -> list[Route]:
        return [Route("/", self._page), Route("/health", self._health), Route("/metrics", self._metrics)]

    def report(self) -> str:
        """Return the page as an HTML file that needs no server."""
        health, status = self._read_status()
        self._read_new_rounds(status)
        return Page(self._home, live=False).html(health, status, self._timeline, self._charts, "")

    def announce_end(self) -> None:
        """Give every open page the state in which this process's node has ended."""
        self._has_ended, deadline = True, time.monotonic() + CLOSING_SECONDS
        while (now := time.monotonic()) < deadline and (
            self._held or now < self._answered_at + TURNAROUND_SECONDS
        ):
            time.sleep(_LOOK_EVERY)

    @cached_property
    def _live_page(self) -> Page:
        return Page(self._home, live=True)

    async def _page(self, request: Request) -> Response:
        wait = _WAIT.fullmatch(request.headers.get("Prefer", ""))
        due, is_last = time.monotonic() + (min(int(wait[1]), LONGEST_WAIT) if wait else 0), False
        self._held += 1
        try:
            while time.monotonic() < due and not self._has_ended:  # noqa: ASYNC110
                await asyncio.sleep(_LOOK_EVERY)
            async with self._page_lock:
                is_last = self._has_ended
                return await run_in_threadpool(self._render_page, is_last)
        finally:
            self._answered_at = self._answered_at if is_last else time.monotonic()
            self._held -= 1

    def _render_page(self, is_last: bool) -> Response:
        (health, status), ledger_error = self._read_status(), ""
        try:
            self._read_new_rounds(status)
        except (InputError, Halt) as error:
            ledger_error = str(error)
        html = self._live_page.html(
            health, status, self._timeline, self._charts, ledger_error, is_last=is_last
        )
        return HTMLResponse(html, headers={POLICY_HEADER: self._live_page.policy})

    def _health(self, request: Request) -> Response:
        health = self._read_status()[0]
        if not request.state.is_trusted:
            # A reason may quote a row, a path or an address.
            health = health.model_copy(update={"reason": "the reason needs the dashboard's token"})
        code = HTTPStatus.OK if health.ok else HTTPStatus.SERVICE_UNAVAILABLE
        return Response(health.model_dump_json() + "\n", code, media_type="application/json")

    def _metrics(self, _: Request) -> Response:
        return Response(
            metrics_text(*self._read_status()), media_type="text/plain; version=0.0.4; charset=utf-8"
        )

    def _read_status(self) -> tuple[Health, Status | None]:
        """Return the node's health, and its status if it has a readable one."""
        if awaits_first_status(self._home):
            if self._has_ended:
                reason = "the node ended before it entered a swarm; its log says why"
                return Health(ok=False, phase="stopped", reason=reason), None
            return Health(ok=False, phase="starting", reason=LOADING), None
        try:
            status = last_status(self._home, has_ended=self._has_ended)
        except (InputError, OSError) as error:
            return Health(ok=False, phase="unknown", reason=str(error)), None
        return health_of(status), status

    def _read_new_rounds(self, status: Status | None) -> None:
        """Bring the timeline and the charts up to date with the ledger."""
        if status is None:
            return
        # The home may have been emptied and used again.
        if status.swarm_id != self._swarm:
            self._swarm, self._timeline = status.swarm_id, Timeline()
        try:
            self._timeline.read_new_rounds(self._home, status.held_out)
        finally:
            timeline, amended = self._timeline, {each.round for each in status.amendments}
            timeline.held_out |= status.held_out
            if (
                key := (self._swarm, timeline.last_round, len(timeline.held_out), amended)
            ) != self._charts_key:
                self._charts, self._charts_key = charts_of(timeline.rounds, timeline.held_out, amended), key


def awaits_first_status(home: Home) -> bool:
    """Return whether a node is running in this home but has not written a status yet."""
    return home.folder.is_dir() and not home.status_file.exists() and home.is_running()
