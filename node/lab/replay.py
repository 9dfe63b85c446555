"""Audits a home: every signature and accepted contribution is checked, and the training is run again."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pydantic import BaseModel

from dgrpo.node.errors import Halt, InputError
from dgrpo.node.policy.learner import tensors_digest
from dgrpo.node.round.assembly import build_trainer, require_same_files
from dgrpo.node.round.batching import Pass
from dgrpo.node.round.checking import contradiction, examine
from dgrpo.node.round.drills import Verifier
from dgrpo.node.round.measures import RoundSummary
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.round.updating import apply_round
from dgrpo.node.store.checkpoint import load_checkpoint
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import Ledger, damaged
from dgrpo.node.store.local import Local
from dgrpo.node.swarm.blocks import Commit
from dgrpo.node.swarm.chain import Chain
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.quorum import tolerated_liars
from dgrpo.node.swarm.strikes import EQUIVOCATION

_UNLIKE = (
    "either the record is false, or this machine's hardware, software or --threads are unlike the swarm's"
)


class CheckedStrike(BaseModel):
    round: int
    peer_id: PeerId
    cause: str
    witnesses: list[PeerId]
    # Whether this machine finds the same, and what it finds.
    upheld: bool
    evidence: str


class Audit(BaseModel):
    """The field names are those of the JSON."""

    swarm_id: str
    round: int
    weights_digest: str
    # The last round after which f+1 members signed for the replayed weights, in their next reports.
    vouched_round: int | None = None
    # The round of the home's checkpoint, if it has one. Its weights are the replayed ones.
    checkpoint_round: int | None = None
    strikes: list[CheckedStrike] = []
    evicted: dict[PeerId, int]


def replay(home: Home, ledger: Ledger, local: Local, on_round: Callable[[RoundSummary], None]) -> Audit:
    """Raises Halt, naming the round, at the first thing that does not hold."""
    genesis = ledger.genesis()
    if genesis is None:
        raise InputError(f"the node in {home.folder} has not entered a swarm, so there is nothing to replay")
    # These first, since a running node writes them after its ledger.
    saved, recorded = _saved_digests(home), _recorded_digests(ledger)
    end = ledger.chain(genesis)
    if max([*recorded, *saved], default=0) >= max(1, end.height.round):
        raise damaged(end.height.round, "its commit is missing")

    trainer = build_trainer(genesis.manifest, local)
    require_same_files(trainer, genesis.digests)
    audit = Audit(
        swarm_id=genesis.swarm.hex(),
        round=0,
        weights_digest=trainer.learner.weights_digest().hex(),
        checkpoint_round=next(iter(saved), None),
        evicted=dict(end.roster.evicted),
    )
    passes = []
    for chain, commit, following in ledger.history(genesis):
        if chain.height >= end.height:
            break
        if chain.height.round == 0:
            continue
        if not genesis.manifest.heterogeneous:
            _require_vouched(chain, commit, audit)
        passes.append(_checked_pass(trainer, chain, commit, audit))
        if not following.refill:
            summary, passes = apply_round(trainer, chain.height.round, passes), []
            audit.round, audit.weights_digest = summary.round, summary.weights_digest
            _require_same(audit, recorded, "the node recorded")
            _require_same(audit, saved, "its checkpoint holds")
            on_round(summary)
    return audit


def _recorded_digests(ledger: Ledger) -> dict[int, str]:
    return {each.round: each.weights_digest for each in _summaries(ledger)}


def _summaries(ledger: Ledger) -> Iterator[RoundSummary]:
    for round_number, stored in enumerate(ledger.summaries(), start=1):
        try:
            yield RoundSummary.model_validate_json(stored)
        except ValueError:
            raise damaged(round_number, "its summary is unreadable") from None


def _saved_digests(home: Home) -> dict[int, str]:
    """Of the tensors themselves, whatever the file says about them."""
    if (checkpoint := load_checkpoint(home.checkpoint_file)) is None:
        return {}
    weights = [each for each in checkpoint.tensors.items() if each[0].startswith("weights/")]
    return {checkpoint.round: tensors_digest(weights).hex()}


def _require_same(audit: Audit, digests: dict[int, str], source: str) -> None:
    if (digest := digests.get(audit.round, audit.weights_digest)) != audit.weights_digest:
        raise Halt(
            f"after round {audit.round} the replay has the weights {audit.weights_digest:.12}, "
            f"but {source} {digest:.12}; {_UNLIKE}"
        )


def _require_vouched(chain: Chain, commit: Commit, audit: Audit) -> None:
    signed = [report.weights_digest.hex() for report in commit.block.reported.values()]
    if signed.count(audit.weights_digest) <= tolerated_liars(len(chain.members)):
        _require_same(
            audit,
            {audit.round: max(set(signed) - {audit.weights_digest}, key=signed.count)},
            "members signed for",
        )
    audit.vouched_round = audit.round


def _checked_pass(trainer: Trainer, chain: Chain, commit: Commit, audit: Audit) -> Pass:
    dealt, findings = chain.deal(len(trainer.dataset.training)), chain.findings(commit.block)
    bodies = {contribution.signer: contribution.body for contribution in commit.contributions}
    heterogeneous = trainer.manifest.heterogeneous
    # Where members voted on a judge's opinions, the ledger has the result.
    facts = {
        name: each for name, each in trainer.defenses.items() if heterogeneous or isinstance(each, Verifier)
    }
    checking = replace(trainer, defenses=facts)
    found = {sender: examine(checking, dealt[sender], body) for sender, body in bodies.items()}
    for sender, outcome in {}.items() if heterogeneous else findings.outcomes.items():
        if false := contradiction(trainer, outcome, found[sender][0]):
            raise Halt(
                f"round {chain.height.round} accepts the contribution of {short(sender)}, "
                f"but {found[sender][1] or false}; {_UNLIKE}"
            )
    for sender, strike in sorted(findings.strikes.items()):
        evidence = (
            "it signed two versions of one message" if strike.cause == EQUIVOCATION else found[sender][1]
        )
        audit.strikes.append(
            CheckedStrike(
                round=chain.height.round,
                peer_id=sender,
                cause=strike.cause,
                witnesses=list(strike.witnesses),
                upheld=bool(evidence),
                evidence=evidence or "its contribution passes every check here",
            )
        )
    outcomes = (
        {sender: verdict for sender, (verdict, _) in found.items()} if heterogeneous else findings.outcomes
    )
    return Pass(dealt, outcomes, bodies, findings.strikes)
