"""A swarm in one process: the daemon's steps, with no network, signatures or deadlines."""

from collections.abc import Callable
from itertools import islice

from dgrpo.node.lab.results import (
    NodeResult,
    Result,
    Role,
    RoundResult,
    rejected_fractions,
    roles_of,
    round_result,
)
from dgrpo.node.round.apply import apply_round
from dgrpo.node.round.assembly import build_trainer
from dgrpo.node.round.drills import Attack
from dgrpo.node.round.local import Local, published
from dgrpo.node.round.measures import RoundSummary
from dgrpo.node.round.measuring import evaluate
from dgrpo.node.round.steps import check, contribute
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.deal import Deal, deal
from dgrpo.node.swarm.identity import Key, PeerId
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.messages import digest_of
from dgrpo.node.swarm.outcome import outcomes_of
from dgrpo.node.swarm.records import encode_contribution


def run_lab(
    manifest: Manifest,
    *,
    nodes: int = 4,
    attack: str | None = None,
    attackers: int = 1,
    local: Local | None = None,
    on_round: Callable[[RoundResult], None] = lambda _: None,
) -> Result:
    """Honest members hold the same weights, so one copy of the model serves them all."""
    trainer = build_trainer(*published(manifest, local or Local(threads=1)))
    peers = sorted(Key(digest_of(f"virtual peer {index}".encode())).peer_id for index in range(nodes))
    roles = dict(zip(peers, roles_of(nodes, attackers if attack else 0), strict=True))
    before = evaluate(trainer)
    summaries = []
    for round_number in range(1, manifest.rounds + 1):
        summaries.append(
            _play_round(trainer, round_number, roles, trainer.attacks[attack] if attack else None)
        )
        on_round(round_result(summaries[-1], roles))
    digest = trainer.learner.weights_digest().hex()
    return Result(
        rounds=manifest.rounds,
        manifest=manifest.model_dump(),
        data_digest=trainer.dataset.digest,
        nodes=[
            NodeResult(peer_id=peer, role=role, round=manifest.rounds, weights_digest=digest)
            for peer, role in roles.items()
        ],
        before=before,
        after=evaluate(trainer) if manifest.rounds else before,
        rejected=rejected_fractions(summaries, roles),
        history=[round_result(summary, roles) for summary in summaries],
    )


def _play_round(
    trainer: Trainer, round_number: int, roles: dict[PeerId, Role], attack: Attack | None
) -> RoundSummary:
    roster = list(roles)
    dealt = deal(trainer.manifest, round_number, len(trainer.dataset.training), roster)
    bodies = _contributions(trainer, dealt, roles, attack)
    verdicts = {sender: check(trainer, sender, dealt[sender], body) for sender, body in bodies.items()}
    outcomes = outcomes_of(dict.fromkeys(roster, verdicts), roster)
    return apply_round(trainer, round_number, dealt, outcomes, bodies)


def _contributions(
    trainer: Trainer, dealt: Deal, roles: dict[PeerId, Role], attack: Attack | None
) -> dict[PeerId, bytes]:
    honest_slots = tuple(slot for peer, share in dealt.items() if roles[peer] == "honest" for slot in share)
    # Tokens do not depend on the batch, so the honest shares are sampled as one.
    honest = iter(contribute(trainer, honest_slots))
    return {
        peer: encode_contribution(
            list(islice(honest, len(share)))
            if roles[peer] == "honest"
            else contribute(trainer, share, attack)
        )
        for peer, share in dealt.items()
    }
