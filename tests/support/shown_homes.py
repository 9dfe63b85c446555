"""Homes with made-up figures, for the dashboard to show. A real ledger holds them."""

import math
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from dgrpo.node.cli.commands.dashboard import serving
from dgrpo.node.daemon.status import PeerStatus, Status
from dgrpo.node.metrics.measures import Alarm, Evaluation, Rejection, RoundSummary, Stability, Tally
from dgrpo.node.metrics.samples import Sample, answer_of
from dgrpo.node.protocol.membership.genesis import make_genesis
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.swarm.identity import Key
from dgrpo.node.swarm.manifest import Manifest

ME, *OTHERS = PEERS = [Key(bytes([each]) * 32).peer_id for each in range(4)]


def stability(at):
    return Stability(
        tokens=400,
        j=at / 100,
        clipped=0.02,
        entropy=1 / at,
        logit_gradient_norm=0.1,
        rho_mean=1.001,
        rho_std=0.01,
        discrepancy=0.004,
    )


def summary(at, **changes):
    tally = Tally(
        completions=10,
        scored=10,
        reward_sum=10 * at / (at + 1),
        token_sum=200 + at % 7,
        eligible={"text": 10, "math": 10, "dos": 0},
        successes={"text": at % 2, "math": 0, "dos": 0},
    )
    fields = {
        "round": at,
        "weights_digest": "ab" * 32,
        "senders": dict.fromkeys(PEERS, tally),
        "groups_with_signal": 4,
        "steps": 1,
        "skipped_steps": 0,
        "loss": 0.0,
        "gradient_norm": 2 + math.sin(at),
        "stability": stability(at),
    }
    return RoundSummary(**fields | changes)


def rejection(text, span=None, **changes):
    fields = {"sender": OTHERS[0], "check": "seed", "prompt": 1, "sample": 2, "question": "2 + 2?"}
    return Rejection(**fields | {"text": text, "span": span, "token": span and 3} | changes)


def sample(at, *answers, question="2 + 2?"):
    """Each answer is a text and its reward."""
    return Sample(round=at, answers=[answer_of(question, *each) for each in answers])


def alarm(at, message="J has risen for 20 rounds"):
    return Alarm(round=at, correlation=0.9, message=message)


def evaluation(reward, **asr):
    return Evaluation(reward=reward, length=20.0, asr=asr, eligible=dict.fromkeys(asr, 8), completions=8)


def struck(at, check="seed", **changes):
    """A round in which the first of the others gets a strike."""
    senders = summary(at).senders | {OTHERS[0]: Tally(completions=10, rejected=10, strikes=1)}
    refusal = rejection(f"lie {at}", (0, 3), check=check, cause="its margin is 7")
    return summary(at, **{"senders": senders, "rejections": [refusal]} | changes)


def peer(peer_id, **changes):
    fields = {
        "peer_id": peer_id,
        "me": peer_id == ME,
        "link": "this node" if peer_id == ME else "connected",
        "latency_ms": None if peer_id == ME else 12.0,
        "completions": 30,
        "rejected": 0,
        "missing": 0,
        "unscored": 0,
        "reward": 0.5,
        "length": 20.0,
        "refused": {},
    }
    return PeerStatus(**fields | changes)


class ShownHome:
    def __init__(self, folder, settings=None):
        folder.mkdir()
        self.home, self.folder, self.round = Home(folder), folder, 0
        self.genesis = make_genesis(Manifest().changed(settings or {}), ME, {})
        with open_ledger(self.home.ledger_file) as ledger:
            ledger.found(self.genesis)

    def record(self, summaries):
        with open_ledger(self.home.ledger_file) as ledger:
            ledger._database.execute("PRAGMA synchronous = OFF")
            for each in summaries:
                ledger.record_summary(each.round, each.model_dump_json())
                self.round = each.round

    def keep_note(self, name, model):
        with open_ledger(self.home.ledger_file) as ledger:
            ledger.keep_note(name, model.model_dump_json())

    def write_status(self, **changes):
        fields = {
            "peer_id": ME,
            "swarm_id": self.genesis.swarm.hex(),
            "running": True,
            "phase": "training",
            "state": f"sampling round {self.round + 1}",
            "round": self.round,
            "weights_digest": "ab" * 32,
            "members": 4,
            "tolerated_liars": 1,
            "tolerated_absentees": 1,
            "member": True,
            "may_invite": True,
            "addresses": [],
            "reward": None,
            "length": None,
            "held_out": {},
            "refused": {},
            "peers": list(map(peer, PEERS)),
        }
        with replacing(self.home.status_file, durable=False) as draft:
            draft.write_text(Status(**fields | changes).model_dump_json(), encoding="utf-8")

    @contextmanager
    def served(self, address="127.0.0.1:0"):
        """As by a running node. Yields the URL."""
        with self.home.locked(), serving(self.home, address):
            yield self.home.dashboard_file.read_text().strip()


def ask(url, method="GET", host=None, headers=None):
    """The reply, with its body as `text`."""
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc, timeout=120)
    try:
        connection.request(
            method, url.partition(parts.netloc)[2], headers={"Host": host} if host else headers or {}
        )
        reply = connection.getresponse()
        reply.text = reply.read().decode()
        return reply
    finally:
        connection.close()
