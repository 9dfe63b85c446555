"""Writes a node's status in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dgrpo.node.daemon.status import Status
from dgrpo.node.dashboard.health import Health

GAUGE, COUNTER = GaugeMetricFamily, CounterMetricFamily
Kind = type[GaugeMetricFamily] | type[CounterMetricFamily]

# The keys of these four tables are fields of `Status`, `Evaluation`, `Stability` and `PeerStatus`.
_NODE: dict[str, tuple[Kind, str]] = {
    "round": (GAUGE, "The last round applied."),
    "last_round": (GAUGE, "The round after which the node ends, if there is one."),
    "seconds_left": (GAUGE, "An estimate of the time until then."),
    "members": (GAUGE, "The size of the roster."),
    "tolerated_liars": (GAUGE, "How many members may lie."),
    "reward": (GAUGE, "The mean reward of the last round's completions."),
    "length": (GAUGE, "Their mean length, in tokens."),
    "gradient_norm": (GAUGE, "Of the last round that had signal."),
    "drift": (GAUGE, "The largest gap between a peer's logits and this node's."),
    "alarm_round": (GAUGE, "The round in which the stability alarm was first raised."),
    "halted_at": (GAUGE, "The last good round, if the members have agreed to halt."),
    "bytes_sent": (COUNTER, "To peers, since the node started."),
    "bytes_received": (COUNTER, "From peers, since the node started."),
    "messages_received": (COUNTER, "Since the node started."),
}
_HELD_OUT = {
    "reward": "The mean reward at the last evaluation.",
    "length": "The mean length at the last evaluation, in tokens.",
}
_STABILITY = {
    "j": "The sum of advantage x (token weight - 1).",
    "clipped": "The fraction of tokens clipped.",
    "entropy": "The mean entropy of the policy.",
    "discrepancy": "The mean of |log rho|.",
    "rho_mean": "The mean of rho, the learner's probability over the sampler's.",
    "rho_std": "The standard deviation of rho.",
}
_PEER: dict[str, tuple[Kind, str]] = {
    "completions": (COUNTER, "The member's completions that came in time."),
    "rejected": (COUNTER, "Those of them that were rejected."),
    "missing": (COUNTER, "Those that did not come in time."),
    "reward": (GAUGE, "The mean reward of its completions."),
    "length": (GAUGE, "Their mean length, in tokens."),
}


def metrics_text(health: Health, status: Status | None) -> str:
    """Return the body of `/metrics`. A figure that is not known yet is left out."""
    return generate_latest(_Metrics(health, status)).decode()


@dataclass(frozen=True)
class _Metrics(Collector):
    health: Health
    status: Status | None

    def collect(self) -> Iterator[Metric]:
        families = [
            _single(GAUGE, "healthy", "1 if /health answers 200.", self.health.ok),
            _labelled(GAUGE, "phase", "1 for what the node is doing.", ("phase",), {(self.health.phase,): 1}),
        ]
        if self.status:
            families += [
                *_node_metrics(self.status),
                *_model_metrics(self.status),
                *_peer_metrics(self.status),
            ]
        return (each for each in families if each.samples)


def _node_metrics(status: Status) -> Iterator[Metric]:
    identity = {(status.peer_id, status.name, status.swarm_id): 1}
    yield _labelled(GAUGE, "node_info", "Which node this is.", ("peer", "name", "swarm"), identity)
    for name, (kind, meaning) in _NODE.items():
        yield _single(kind, name, meaning, getattr(status, name))
    yield _single(GAUGE, "evicted", "How many peers have been put out for cheating.", len(status.evicted))
    if status.condition:
        conditions = {(status.condition,): 1}
        yield _labelled(GAUGE, "condition", "1 for the state that it is in.", ("condition",), conditions)
    if status.speed:
        yield _single(GAUGE, "round_seconds", "The mean of the latest rounds.", status.speed.round_seconds)
    refused = {(reason,): count for reason, count in status.refused.items()}
    yield _labelled(COUNTER, "messages_refused", "Since the node started.", ("reason",), refused)


def _model_metrics(status: Status) -> Iterator[Metric]:
    yield _single(GAUGE, "alarm", "1 while the stability alarm is raised.", status.alarm is not None)
    yield _by_function("function_reward", "Its mean in the last round, unweighted.", status.rewards)
    if status.stability:
        for name, meaning in _STABILITY.items():
            yield _single(GAUGE, f"stability_{name}", meaning, getattr(status.stability, name))
    if status.held_out:
        at = max(status.held_out)
        yield _single(GAUGE, "held_out_round", "The round of the last evaluation.", at)
        for name, meaning in _HELD_OUT.items():
            yield _single(GAUGE, f"held_out_{name}", meaning, getattr(status.held_out[at], name))
        yield _by_function("held_out_function_reward", "Its mean, unweighted.", status.held_out[at].rewards)
        rates = {(attack,): rate for attack, rate in status.held_out[at].asr.items()}
        yield _labelled(GAUGE, "held_out_attack_success", "How often a payload shows.", ("attack",), rates)


def _peer_metrics(status: Status) -> Iterator[Metric]:
    labels = ("peer", "name")
    peers = {(each.peer_id, each.name): each for each in (*status.peers, *status.evicted_peers)}
    for name, (kind, meaning) in _PEER.items():
        values = {key: getattr(peer, name) for key, peer in peers.items()}
        yield _labelled(kind, f"peer_{name}", meaning, labels, values)
    strikes = {key: len(peer.strikes) for key, peer in peers.items()}
    yield _labelled(GAUGE, "peer_strikes", "Its strikes that still count.", labels, strikes)
    links = {key: peer.is_reached for key, peer in peers.items() if not peer.me}
    yield _labelled(GAUGE, "peer_connected", "1 if this node reaches it.", labels, links)
    latencies = {key: peer.latency_ms / 1000 for key, peer in peers.items() if peer.latency_ms is not None}
    yield _labelled(GAUGE, "peer_latency_seconds", "Of a call to it.", labels, latencies)


def _by_function(name: str, meaning: str, means: Mapping[str, float]) -> Metric:
    return _labelled(GAUGE, name, meaning, ("function",), {(each,): mean for each, mean in means.items()})


def _single(kind: Kind, name: str, meaning: str, value: float | None) -> Metric:
    return _labelled(kind, name, meaning, (), {(): value})


def _labelled(
    kind: Kind, name: str, meaning: str, labels: tuple[str, ...], values: Mapping[Any, float | None]
) -> Metric:
    family = kind(f"dgrpo_{name}", meaning, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric(key, value)
    return family
