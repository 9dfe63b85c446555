"""Audits a home: every signature and accepted contribution is checked, and the training is run again."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from dgrpo.node.config.local import Local
from dgrpo.node.daemon.status import AmendmentStatus, amendment_statuses
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.metrics.measures import RoundSummary
from dgrpo.node.policy.model.digests import state_digests
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.states import encode_state
from dgrpo.node.protocol.chain.strikes import EQUIVOCATION
from dgrpo.node.protocol.consensus.blocks import Commit
from dgrpo.node.protocol.consensus.quorum import tolerated_liars
from dgrpo.node.protocol.event_log import false_slot_cause
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.messages.blobs import ORIGIN, anchor_name, snapshot_name
from dgrpo.node.protocol.messages.wire import DIGEST_BYTES
from dgrpo.node.protocol.sync.offers import adopted_anchor
from dgrpo.node.round.amending import follow
from dgrpo.node.round.assembly import build_trainer, require_same_files
from dgrpo.node.round.checker import Checker
from dgrpo.node.round.checking import check, contradiction, with_rewards_of
from dgrpo.node.round.drift import distance
from dgrpo.node.round.drills import Verifier
from dgrpo.node.round.resuming import begin, starts_from_origin
from dgrpo.node.round.shared_round import shared_round
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.round.updating import apply_commit
from dgrpo.node.store.blob_store import BlobStore
from dgrpo.node.store.checkpoint import load_checkpoint, unusable
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import Ledger, damaged
from dgrpo.node.store.weights_file import read_weights
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.records import Verdict

# What a round's summary says that follows from the ledger alone, on any hardware.
_RECORDED: Any = {
    "round": True,
    "passes": True,
    "evidence": True,
    "senders": {
        "__all__": {"completions", "missing", "rejected", "unscored", "strikes", "reward_sum", "token_sum"}
    },
}
_UNLIKE = (
    "either the record is false, or the swarm is native and this machine's hardware, software or --threads "
    "are unlike its own"
)
_CHECKPOINT, _BEST = "its checkpoint", "its file of best weights"


class _Saved(NamedTuple):
    what: str
    round: int
    # Of the tensors themselves, whatever the file says about them.
    digests: bytes


class CheckedStrike(BaseModel):
    round: int
    peer_id: PeerId
    cause: str
    witnesses: list[PeerId]
    # Whether this machine finds the same, and what it finds.
    upheld: bool
    evidence: str


class ChangedReward(BaseModel):
    """A reward that the first release recorded, and that today's reading of the answer does not give."""

    round: int
    peer_id: PeerId
    recorded: float
    found: float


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
    changed_rewards: list[ChangedReward] = []
    evicted: dict[PeerId, int]
    amendments: list[AmendmentStatus] = []


def replay(home: Home, ledger: Ledger, local: Local, on_round: Callable[[RoundSummary], None]) -> Audit:
    """Check and train every round again. Raises Halt, naming the round, at the first fault."""
    genesis = _genesis(home, ledger)
    if first := ledger.first_round():
        raise InputError(
            f"this ledger starts at round {first}; an audit needs a whole one, kept with --keep-rounds 0"
        )
    # These first, since a running node writes them after its ledger.
    saved, recorded = list(_saved(home, genesis)), {each.round: each for each in _summaries(ledger)}
    end = ledger.chain(genesis)
    if max([*recorded, *(each.round for each in saved)], default=0) >= max(1, end.height.round):
        raise damaged(end.height.round, "its commit is missing")

    trainer = build_trainer(genesis.manifest, replace(local.with_revisions_of(genesis), engine=None))
    require_same_files(trainer, genesis.digests)
    files = BlobStore(home.weights_folder)
    if genesis.origin and starts_from_origin(trainer, genesis):
        files.checked_path(ORIGIN, genesis.origin.weights, 0)
    begin(trainer, home, genesis)
    audit = Audit(
        swarm_id=genesis.swarm.hex(),
        round=0,
        weights_digest=trainer.learner.weights_digest().hex(),
        checkpoint_round=next((each.round for each in saved if each.what == _CHECKPOINT), None),
        evicted=dict(end.roster.evicted),
        amendments=amendment_statuses(end.amendments),
    )
    _require_saved(audit, trainer, saved)
    reached = Chain.founded(genesis)
    for chain, commit, following in ledger.history(genesis):
        if chain.height >= end.height:
            break
        reached = following
        if chain.height.round == 0:
            continue
        _require_vouched(chain, commit, audit)
        if chain.halts(commit.block):
            break
        follow(trainer, chain.amendments.settings)
        if chain.computes:
            checker = _audit_results(trainer, chain, commit, audit)
        else:
            checker = _audit_pass(trainer, files, chain, commit, audit)
        if summary := apply_commit(trainer, checker, commit, files):
            audit.round, audit.weights_digest = summary.round, summary.weights_digest
            _require_recorded(audit, summary, recorded.get(audit.round, summary))
            _require_saved(audit, trainer, saved)
            on_round(summary)
    # `end` rests on the last sync point, which nobody has signed.
    if encode_state(reached) != encode_state(end):
        raise damaged(reached.height.round, "its commits do not lead to its last sync point")
    return audit


def _genesis(home: Home, ledger: Ledger) -> Genesis:
    try:
        genesis = ledger.genesis()
    except InputError as error:
        raise damaged(0, error) from None
    if genesis is None:
        raise InputError(f"the node in {home.folder} has not entered a swarm, so there is nothing to replay")
    return genesis


def _summaries(ledger: Ledger) -> Iterator[RoundSummary]:
    for round_number, stored in enumerate(ledger.summaries(), start=1):
        try:
            yield RoundSummary.model_validate_json(stored)
        except ValueError:
            raise damaged(round_number, "its summary is unreadable") from None


def _saved(home: Home, genesis: Genesis) -> Iterator[_Saved]:
    """Yield each file that `export` or `fork` might take."""
    files = {home.checkpoint_file: _CHECKPOINT, home.best_file: _BEST}
    for round_number in BlobStore(home.weights_folder).snapshot_rounds():
        files[home.weights_folder / snapshot_name(round_number)] = "its snapshot"
    for path, what in files.items():
        if checkpoint := load_checkpoint(path):
            misnamed = path.parent == home.weights_folder and path.name != snapshot_name(checkpoint.round)
            if checkpoint.swarm != genesis.swarm or checkpoint.round < 0 or misnamed:
                raise unusable(path, "does not belong to this ledger")
            yield _Saved(what, checkpoint.round, state_digests(checkpoint.tensors))


def _require_saved(audit: Audit, trainer: Trainer, saved: Iterable[_Saved]) -> None:
    for each in saved:
        if each.round == audit.round:
            _require_same(audit, each.digests[:DIGEST_BYTES].hex(), f"{each.what} holds")
            if each.what != _BEST and each.digests[DIGEST_BYTES:] != trainer.learner.optimiser_digest():
                raise Halt(f"after round {audit.round} {each.what} holds another optimiser; {_UNLIKE}")


def _require_same(audit: Audit, digest: str, source: str) -> None:
    if digest != audit.weights_digest:
        raise Halt(
            f"after round {audit.round} the replay has the weights {audit.weights_digest:.12}, "
            f"but {source} {digest:.12}; {_UNLIKE}"
        )


def _require_recorded(audit: Audit, replayed: RoundSummary, recorded: RoundSummary) -> None:
    _require_same(audit, recorded.weights_digest, "the node recorded")
    if replayed.model_dump(include=_RECORDED) != recorded.model_dump(include=_RECORDED):
        raise damaged(audit.round, "its summary is not what its commits lead to")


def _require_vouched(chain: Chain, commit: Commit, audit: Audit) -> None:
    manifest = chain.manifest
    signed = [report.weights_digest.hex() for report in commit.block.reported.values()]
    # There, only the node's own reports can have its weights.
    unlike = manifest.heterogeneous or manifest.measures_drift
    if signed.count(audit.weights_digest) > (0 if unlike else tolerated_liars(len(chain.members))):
        audit.vouched_round = audit.round
    elif not unlike:
        _require_same(
            audit, max(set(signed) - {audit.weights_digest}, key=signed.count), "members signed for"
        )


def _audit_pass(trainer: Trainer, files: BlobStore, chain: Chain, commit: Commit, audit: Audit) -> Checker:
    """Check a commit's anchor, contributions and strikes. Return the checker, which holds the verdicts."""
    result, round_number = chain.result(commit.block), chain.height.round
    if blob := adopted_anchor(chain, commit):
        anchor = read_weights(
            files.checked_path(anchor_name(blob), blob, round_number), trainer.learner.weights()
        )
        if objection := distance(trainer, anchor).objection(trainer.manifest, beyond_doubt=True):
            raise Halt(f"round {round_number} adopts an anchor, but {objection}; {_UNLIKE}")
    # Where members voted on a judge's opinions, the ledger has the result.
    verifiers = {name: each for name, each in trainer.defenses.items() if isinstance(each, Verifier)}
    facts = trainer if trainer.manifest.heterogeneous else replace(trainer, defenses=verifiers)
    checker = Checker(facts, chain)
    found = {each.signer: checker.verdict(each) for each in commit.contributions}
    for message in () if trainer.manifest.heterogeneous else commit.contributions:
        sender, own = message.signer, found[message.signer]
        if own.refusal and trainer.manifest.slack:
            # A token that was just within the slack for the members may be just over it here.
            own = check(facts, checker.deal[sender], message.contribution, defend=False)
        if chain.is_from_first_release(commit.block):
            own = _with_recorded_rewards(own, result.outcomes[sender], round_number, sender, audit)
        if false := contradiction(facts, result.outcomes[sender], own):
            raise Halt(
                f"round {round_number} accepts the contribution of {short(sender)}, "
                f"but {own.cause or false}; {_UNLIKE}"
            )
    _note_strikes(audit, chain, commit, {sender: verdict.cause for sender, verdict in found.items()})
    return checker


def _audit_results(trainer: Trainer, chain: Chain, commit: Commit, audit: Audit) -> Checker:
    """Compute each piece that a commit settles, from the ledger alone, and check its strikes."""
    assert chain.sharing
    shared, evidence = shared_round(trainer, chain.height.round), {}
    for piece in chain.settlement(commit.block).settled:
        own = shared.result(piece)
        # A false accusation changes no weight, and shows as a strike that is not upheld.
        if piece.settled and piece.settled.sum and (error := shared.error(piece)):
            raise Halt(f"in round {chain.height.round}, {error}")
        for signer, result in piece.results.items():
            if result.conflicts_with(own):
                evidence[signer] = f"its result for {piece.name} is not the one that this machine computes"
        for false in own.false_slots:
            evidence.setdefault(
                chain.sharing.senders[false.slot] or "", false_slot_cause(trainer.manifest, false)
            )
    _note_strikes(audit, chain, commit, evidence)
    return Checker(trainer, chain)


def _note_strikes(audit: Audit, chain: Chain, commit: Commit, found: Mapping[PeerId, str]) -> None:
    """Add a commit's strikes to the audit, each with the fault that this machine has found in its member."""
    for sender, strike in sorted(chain.result(commit.block).strikes.items()):
        evidence = (
            "it signed two versions of one message" if strike.cause == EQUIVOCATION else found.get(sender)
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


def _with_recorded_rewards(
    own: Verdict, recorded: Verdict, round_number: int, sender: PeerId, audit: Audit
) -> Verdict:
    """Return this machine's verdict with the recorded rewards, and list in the audit those that differ."""
    if len(own.scores) != len(recorded.scores):
        return own
    pairs = list(zip(own.scores, recorded.scores, strict=True))
    audit.changed_rewards += [
        ChangedReward(round=round_number, peer_id=sender, recorded=theirs.reward, found=mine.reward)
        for mine, theirs in pairs
        if mine.reward is not None and theirs.reward is not None and mine.reward != theirs.reward
    ]
    return with_rewards_of(recorded, own)
