"""From many members' verdicts to one outcome for each sender: a pure function of the block."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.quorum import tolerated_liars
from dgrpo.node.swarm.records import Mark, Verdict

# A sender that is not in here is missing.
Outcomes = dict[PeerId, Verdict]
# By reporter, then by sender.
Reported = Mapping[PeerId, Mapping[PeerId, Verdict]]

# The objection to a completion on which the members' defenses gave no majority.
DISPUTED = "disputed"

Claim = TypeVar("Claim", bound=Hashable)


def outcomes_of(
    reported: Reported, roster: Sequence[PeerId], voided: Collection[PeerId] = (), *, refills: bool = False
) -> Outcomes:
    outcomes = {}
    for sender in roster:
        verdicts = {reporter: each[sender] for reporter, each in reported.items() if sender in each}
        if sender not in voided and (outcome := _outcome(verdicts, sender, len(roster), refills)):
            outcomes[sender] = outcome
    return outcomes


def _outcome(
    verdicts: Mapping[PeerId, Verdict], sender: PeerId, members: int, refills: bool
) -> Verdict | None:
    wholes = {reporter: (each.digest, each.refusal, len(each.marks)) for reporter, each in verdicts.items()}
    whole = _best_supported(wholes.items(), sender, members)
    if whole is None:
        return None
    digest, refusal, count = whole
    backers = [reporter for reporter in verdicts if wholes[reporter] == whole]
    marks = tuple(
        _agreed_mark({reporter: verdicts[reporter].marks[index] for reporter in backers}, sender, members)
        for index in range(0 if refusal else count)
    )
    if refills and not _beyond_liars(marks, [verdicts[reporter] for reporter in backers], members):
        return None
    return Verdict(digest, refusal, marks)


def _beyond_liars(marks: Sequence[Mark], backing: Sequence[Verdict], members: int) -> bool:
    """With few honest backers, a liar could drop a completion just by disputing its mark."""
    liars = tolerated_liars(members)
    return len(backing) > 2 * liars or all(
        sum(verdict.marks[index] == mark for verdict in backing) > liars for index, mark in enumerate(marks)
    )


def _agreed_mark(marks: Mapping[PeerId, Mark], sender: PeerId, members: int) -> Mark:
    rewards = [(reporter, mark.reward) for reporter, mark in marks.items() if mark.reward is not None]
    objections = _best_supported([(each, mark.objections) for each, mark in marks.items()], sender, members)
    return Mark(_best_supported(rewards, sender, members), (DISPUTED,) if objections is None else objections)


def _best_supported(claims: Iterable[tuple[PeerId, Claim]], sender: PeerId, members: int) -> Claim | None:
    backers: dict[Claim, set[PeerId]] = defaultdict(set)
    for reporter, claim in claims:
        backers[claim].add(reporter)
    support = {
        claim: len(reporters)
        for claim, reporters in backers.items()
        if len(reporters) > tolerated_liars(members) and (members == 1 or reporters != {sender})
    }
    most = max(support.values(), default=0)
    best = [claim for claim, count in support.items() if count == most]
    return best[0] if len(best) == 1 else None
