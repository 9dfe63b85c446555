"""Reads what was sent in one round, and what became of it, from a ledger. It needs no model."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from dgrpo.node.errors import InputError
from dgrpo.node.metrics.measures import Rejection, RoundSummary
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.consensus.blocks import Commit
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.store.ledger import Ledger, damaged
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.records import Score


class SentCompletion(BaseModel):
    """One completion that was sent, and the verdict on it."""

    prompt: int
    sample: int
    pass_number: int
    sender: PeerId
    name: str
    row: int
    question: str | None = None
    text: str
    # None in a share that was rejected whole, and in a heterogeneous swarm, which agrees on no reward.
    reward: float | None
    # `unrecorded` if this node rejected some of the sender's, and the ledger does not say which.
    verdict: Literal["accepted", "rejected", "unscored", "unrecorded"]
    checks: list[str]
    # The failing token's place in the completion, and its characters in `text`.
    token: int | None = None
    span: tuple[int, int] | None = None


class SentShare(BaseModel):
    """One member's share of a pass, and the verdict on its contribution as a whole."""

    pass_number: int
    sender: PeerId
    name: str
    slots: int
    verdict: Literal["accepted", "rejected", "missing"]
    # The check that it failed, this node's own account of why, and the cause of any strike.
    check: str | None
    cause: str | None
    strike: str | None


class SettledPiece(BaseModel):
    """One piece of a shared update, and the members whose results settled it."""

    step: int
    # Its first and its last.
    prompts: tuple[int, int]
    signers: list[PeerId]
    sum_bytes: int


class Transcript(BaseModel):
    """A round as `inspect` shows it. The field names are those of the JSON."""

    round: int
    weights_digest: str
    shares: list[SentShare]
    completions: list[SentCompletion]
    pieces: list[SettledPiece] = []
    # By sender, how many of its `unrecorded` completions were rejected.
    unrecorded: dict[PeerId, int] = {}


def read_transcript(ledger: Ledger, genesis: Genesis, round_number: int | None) -> Transcript:
    """Returns the transcript of that round, or by default of the last one that the node applied."""
    summary = _summary(ledger, round_number)
    transcript = Transcript(
        round=summary.round, weights_digest=summary.weights_digest, shares=[], completions=[]
    )
    for chain, commit, following in ledger.history(genesis, since=summary.round):
        if chain.computes:
            _add_results(transcript, chain, commit, summary.rejections)
        for share, completions in () if chain.computes else _shares(chain, commit, summary.rejections):
            transcript.shares.append(share)
            transcript.completions += completions
        if not following.refill:
            break
    transcript.completions.sort(key=lambda each: (each.prompt, each.sample, each.pass_number))
    _add_own_verdicts(transcript, summary)
    return transcript


def last_round_with_rejections(ledger: Ledger) -> int | None:
    for stored in reversed(list(ledger.summaries())):
        # `read_transcript` names a damaged one.
        with suppress(ValidationError):
            if (summary := RoundSummary.model_validate_json(stored)).rejections:
                return summary.round
    return None


def _summary(ledger: Ledger, round_number: int | None) -> RoundSummary:
    """Returns the round's stored summary, or raises an error that says why the ledger lacks it."""
    first = max(1, ledger.first_round())
    newest = deque(ledger.summaries(after=first - 1), maxlen=1)
    if not newest:
        raise InputError(
            "the ledger holds no finished round yet; `dgrpo-node status` says what the node is doing"
        )
    try:
        last = RoundSummary.model_validate_json(newest[0])
        if round_number is None:
            return last
        held = f"the ledger holds rounds {first} to {last.round}"
        if round_number > last.round:
            raise InputError(f"this node has not applied round {round_number}; {held}")
        if round_number < first:
            raise InputError(
                f"round {round_number} was pruned, or skipped in catching up; {held}, "
                "and `start --keep-rounds 0` keeps all from now on"
            )
        summary = RoundSummary.model_validate_json(next(ledger.summaries(after=round_number - 1)))
    except ValidationError:
        raise damaged(round_number or first, "a summary from there on is unreadable") from None
    if summary.round != round_number:
        raise damaged(round_number, "its summary is missing")
    return summary


def _shares(
    chain: Chain, commit: Commit, rejections: list[Rejection]
) -> Iterator[tuple[SentShare, list[SentCompletion]]]:
    """Yields each member's share of one pass, with the completions that it sent."""
    result, pass_number = chain.result(commit.block), chain.height.pass_number
    completions_of = {each.signer: each.contribution.completions for each in commit.contributions}
    # Of a rejection with no slot, or with a cause, the whole contribution is at fault.
    refusals = {
        each.sender: each
        for each in rejections
        if each.pass_number == pass_number and (each.cause or each.prompt is None)
    }
    for sender in chain.members:
        places = [place for place, owner in enumerate(chain.progress.owners) if owner == sender]
        outcome, strike = result.outcomes.get(sender), result.strikes.get(sender)
        own = refusals.get(sender)
        check = outcome and (outcome.refusal or (own and own.check))
        if not (places or check or strike):
            continue
        share = SentShare(
            pass_number=pass_number,
            sender=sender,
            name=short(sender),
            slots=len(places),
            verdict="missing" if outcome is None else "rejected" if check else "accepted",
            check=check or None,
            cause=own.cause or None if own else None,
            strike=strike.cause if strike else None,
        )
        sent = completions_of.get(sender, ())
        # A malformed contribution has no completions to show.
        sent = sent if len(sent) == len(places) else ()
        scores, group = outcome.scores if outcome else (), chain.manifest.grpo.group
        completions = []
        for at, (place, completion) in enumerate(zip(places, sent, strict=False)):
            score = scores[at] if at < len(scores) else Score(None)
            checks = [check] if check else list(score.objections)
            is_unscored = bool(scores) and score.reward is None
            completions.append(
                SentCompletion(
                    prompt=place // group,
                    sample=place % group,
                    pass_number=pass_number,
                    sender=sender,
                    name=share.name,
                    row=completion.row,
                    text=completion.text,
                    reward=score.reward,
                    verdict="rejected" if checks else "unscored" if is_unscored else "accepted",
                    checks=checks,
                )
            )
        yield share, completions


def _add_results(transcript: Transcript, chain: Chain, commit: Commit, rejections: list[Rejection]) -> None:
    """Adds what a pass of a shared update settles: its pieces, their scores and the strikes."""
    assert chain.sharing
    manifest, settlement = chain.manifest, chain.settlement(commit.block)
    accepted = {
        (each.prompt, each.sample): each for each in transcript.completions if each.verdict == "accepted"
    }
    for piece in settlement.step:
        assert piece.settled and piece.settled.sum
        slots, size = piece.slots(manifest), piece.settled.sum.size
        prompts = slots[0] // manifest.grpo.group, slots[-1] // manifest.grpo.group
        transcript.pieces.append(
            SettledPiece(step=chain.sharing.step, prompts=prompts, signers=piece.signers, sum_bytes=size)
        )
        for slot, score in zip(slots, piece.settled.scores, strict=False):
            if each := accepted.get(divmod(slot, manifest.grpo.group)):
                each.reward, each.verdict = score.reward, "unscored" if score.reward is None else "accepted"
    for sender, strike in chain.result(commit.block).strikes.items():
        if refused := [
            each for each in transcript.shares if each.sender == sender and each.check == strike.cause
        ]:
            refused[-1].strike = strike.cause
            continue
        cause = next(
            (each.cause for each in rejections if (each.sender, each.check) == (sender, strike.cause)), None
        )
        transcript.shares.append(
            SentShare(
                pass_number=chain.height.pass_number,
                sender=sender,
                name=short(sender),
                slots=0,
                verdict="rejected",
                check=strike.cause,
                cause=cause,
                strike=strike.cause,
            )
        )


def _add_own_verdicts(transcript: Transcript, summary: RoundSummary) -> None:
    """Adds what blocks do not hold: the failing tokens, and the verdicts that this node reached itself."""
    located = {(each.sender, each.pass_number, each.prompt, each.sample): each for each in summary.rejections}
    questions = {}
    for each in transcript.completions:
        if found := located.get((each.sender, each.pass_number, each.prompt, each.sample)):
            each.verdict, each.checks = "rejected", each.checks or [found.check]
            each.token, each.span, questions[each.row] = found.token, found.span, found.question
    for each in transcript.completions:
        each.question = questions.get(each.row)
    for sender, tally in summary.senders.items():
        theirs = [each for each in transcript.completions if each.sender == sender]
        others = [each for each in theirs if each.verdict != "rejected"]
        unplaced = len(others) - (tally.completions - tally.rejected)
        if unplaced == len(others):
            for each in others:
                each.verdict, each.checks = "rejected", list(tally.reasons)
        elif unplaced > 0:
            transcript.unrecorded[sender] = unplaced
            for each in others:
                each.verdict = "unrecorded"
