"""A swarm in one process: the daemon's steps, with no network, signatures or deadlines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from dgrpo.node.lab.results import (
    ModelResult,
    NodeResult,
    Result,
    Role,
    RoundResult,
    make_result,
    round_result,
)
from dgrpo.node.lab.scenario import Scenario
from dgrpo.node.round.assembly import attack_to_run, build_trainer
from dgrpo.node.round.checking import check
from dgrpo.node.round.contributing import contribute
from dgrpo.node.round.drills import Attack
from dgrpo.node.round.measures import RoundSummary
from dgrpo.node.round.measuring import evaluate
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.round.updating import apply_round
from dgrpo.node.store.local import Local, published
from dgrpo.node.swarm.deal import Deal, deal
from dgrpo.node.swarm.identity import Key, PeerId
from dgrpo.node.swarm.messages import digest_of
from dgrpo.node.swarm.outcome import outcomes_of
from dgrpo.node.swarm.records import encode_contribution


@dataclass(frozen=True)
class VirtualPeer:
    peer_id: PeerId
    role: Role
    model: str
    attack: Attack | None


def run_lab(
    scenario: Scenario, local: Local | None = None, on_round: Callable[[RoundResult], None] = lambda _: None
) -> Result:
    """Members with one model hold the same weights, so one copy of each model serves them all."""
    manifest, local = published(scenario.manifest, local or Local(threads=1))
    names = [scenario.model_of(node) for node in range(scenario.nodes)]
    trainers = {name: build_trainer(manifest, replace(local, model=name)) for name in dict.fromkeys(names)}
    peer_ids = sorted(
        Key(digest_of(f"virtual peer {node}".encode())).peer_id for node in range(scenario.nodes)
    )
    peers = [
        VirtualPeer(
            peer_id,
            role,
            name,
            attack_to_run(trainers[name], scenario.attack) if role == "attacker" else None,
        )
        for peer_id, role, name in zip(peer_ids, scenario.roles, names, strict=True)
    ]
    roles = {peer.peer_id: peer.role for peer in peers}
    honest_models = dict.fromkeys(peer.model for peer in peers if peer.role == "honest")
    before = {name: evaluate(trainers[name]) for name in honest_models}

    summaries = []
    for round_number in range(1, manifest.rounds + 1):
        summaries.append(_play_round(round_number, peers, trainers))
        on_round(round_result(summaries[-1], roles))

    digests = {name: trainer.learner.weights_digest().hex() for name, trainer in trainers.items()}
    nodes = [
        NodeResult(
            peer_id=peer.peer_id,
            role=peer.role,
            model=peer.model,
            round=manifest.rounds,
            weights_digest=digests[peer.model],
        )
        for peer in peers
    ]
    models = {
        name: ModelResult(before=first, after=evaluate(trainers[name]) if manifest.rounds else first)
        for name, first in before.items()
    }
    return make_result(scenario.manifest, trainers[names[0]].dataset.digest, nodes, models, summaries)


def _play_round(
    round_number: int, peers: Sequence[VirtualPeer], trainers: dict[str, Trainer]
) -> RoundSummary:
    """Returns the round as the founder saw it."""
    founder, roster = trainers[peers[0].model], [peer.peer_id for peer in peers]
    dealt = deal(founder.manifest, round_number, len(founder.dataset.training), roster)
    bodies: dict[PeerId, bytes] = {}
    for name, trainer in trainers.items():
        bodies |= _contributions(trainer, dealt, [peer for peer in peers if peer.model == name])
    summaries = []
    for trainer in trainers.values():
        verdicts = {sender: check(trainer, sender, dealt[sender], bodies[sender]) for sender in roster}
        outcomes = outcomes_of(dict.fromkeys(roster, verdicts), roster)
        summaries.append(apply_round(trainer, round_number, dealt, outcomes, bodies))
    return summaries[0]


def _contributions(trainer: Trainer, dealt: Deal, peers: Sequence[VirtualPeer]) -> dict[PeerId, bytes]:
    # Tokens do not depend on the batch, so the honest shares are sampled as one.
    honest = iter(
        contribute(trainer, tuple(slot for peer in peers if not peer.attack for slot in dealt[peer.peer_id]))
    )
    bodies = {}
    for peer in peers:
        share = dealt[peer.peer_id]
        sent = contribute(trainer, share, peer.attack) if peer.attack else list(islice(honest, len(share)))
        bodies[peer.peer_id] = encode_contribution(sent)
    return bodies
