"""Renders the dashboard as one HTML document with its style and script inside."""

import json
import re
import time
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from dgrpo.node.daemon import wording
from dgrpo.node.daemon.status import Status
from dgrpo.node.dashboard import sections
from dgrpo.node.dashboard.charts import Charts
from dgrpo.node.dashboard.health import Health
from dgrpo.node.dashboard.plotting import format_number
from dgrpo.node.dashboard.timeline import Timeline
from dgrpo.node.escaping import escaped
from dgrpo.node.metrics.measures import Rejection
from dgrpo.node.metrics.samples import RECENT_NOTE
from dgrpo.node.store.home import Home
from dgrpo.node.swarm.identity import PeerId, short

# How much of a rejected completion is shown before its failing token.
LEAD_CHARACTERS = 400
# Only these are set as code, so that a peer's words cannot pass for a command to run.
_COMMAND = re.compile(r"`(dgrpo-node [a-z]+)`")


class MarkedText(NamedTuple):
    """A rejected completion, split around its failing token."""

    before: str
    # None where no one token is at fault, and empty for a token without text.
    token: str | None
    after: str


class Page:
    """The page's template and Content-Security-Policy. A live page refreshes itself; a report does not."""

    def __init__(self, home: Home, *, live: bool) -> None:
        self._live = live
        style, script = _asset("page.css"), _asset("page.js")
        # The policy allows only this style and script, so markup that slipped in could do nothing.
        self.policy = (
            f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:; "
            f"connect-src '{'self' if live else 'none'}'; base-uri 'none'; form-action 'none'"
        )
        environment = Environment(
            loader=FunctionLoader(_asset),
            autoescape=True,
            finalize=_visible,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {
            "short": short,
            "figure": format_number,
            "count": "{:,}".format,
            "percent": "{:.0%}".format,
            "seconds": wording.seconds_text,
            "duration": wording.duration_text,
            "speedup": wording.speedup_text,
            "liars": wording.liars_text,
            "round_text": wording.round_text,
            "time_parts": wording.time_parts,
            "delay": wording.delay_text,
            "label": wording.check_label,
            "meaning": wording.check_meaning,
            "split_commands": _COMMAND.split,
            "sentence": lambda text: text[:1].upper() + text[1:],
            "marked": _marked,
            "setting": lambda value: json.dumps(value, ensure_ascii=False),
        }
        constants = {"live": live, "policy": self.policy, "style": Markup(style), "script": Markup(script)}
        self._template = environment.from_string(
            _asset("page.html"), constants | {"report_marker": report_marker, "sections": sections}
        )
        # An open tab tells nodes apart by this until one has a status, and so a peer id.
        self._home_id = sha256(bytes(home.folder.resolve())).hexdigest()[:16] if live else ""

    def html(
        self,
        health: Health,
        status: Status | None,
        timeline: Timeline,
        charts: Charts,
        ledger_error: str,
        *,
        is_last: bool = False,
    ) -> str:
        """Return the page. `is_last` says that its server is about to close."""
        return self._template.render(
            banner=sections.banner(health, status, live=self._live),
            recent=timeline.samples.get(RECENT_NOTE),
            home_id=self._home_id,
            is_last=is_last,
            health=health,
            status=status,
            timeline=timeline,
            charts=charts,
            ledger_error=ledger_error,
            written=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        )


def report_marker(node: PeerId) -> str:
    """Return the text near the top of a report by which `report` recognises a file that it may replace."""
    return f"dgrpo report 1 of {node}"


def _marked(rejection: Rejection) -> MarkedText:
    if rejection.span is None:
        return MarkedText(rejection.text, None, "")
    (start, end), text = rejection.span, rejection.text
    before = text[:start] if start <= LEAD_CHARACTERS else "…" + text[start - LEAD_CHARACTERS : start]
    return MarkedText(before, text[start:end], text[max(start, end) :])


def _visible(value: object) -> object:
    """Spell out control characters, which Jinja's autoescaping leaves alone."""
    return escaped(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
