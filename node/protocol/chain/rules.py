"""The versions of the chain's rules. A block is read by the version that it names, so old ledgers replay."""

from dataclasses import dataclass

from dgrpo.node.protocol.messages.wire import Reason, Refused


@dataclass(frozen=True)
class Rules:
    version: int
    # Whether a joiner votes only once a block holds its report.
    has_newcomers: bool = True
    # Whether two votes or proposals for one step are a fault.
    strikes_double_votes: bool = True
    # Whether a contribution is missing when the reports split evenly on a reward.
    refills_disputes: bool = True
    # Whether missed rounds add up when they are not in a row, and each departure delays the next return.
    limits_absence: bool = True
    # Whether the rounds after such a block share their update, and deal alike to members of about one speed.
    shares_update: bool = True
    # Whether a block may hold an amendment.
    takes_amendments: bool = True


CURRENT = Rules(3)
_SECOND = Rules(2, takes_amendments=False)
_FIRST = Rules(
    1,
    has_newcomers=False,
    strikes_double_votes=False,
    refills_disputes=False,
    limits_absence=False,
    shares_update=False,
    takes_amendments=False,
)


def rules_of(version: int) -> Rules:
    """Return the rules of a version. Raises Refused for one that this release does not know."""
    if version > CURRENT.version:
        raise Refused(Reason.MALFORMED, f"it has rules of version {version}; upgrade dgrpo to read them")
    return (_FIRST, _FIRST, _SECOND, CURRENT)[version]


def mismatch(theirs: int) -> str | None:
    """Return why a peer that runs this version cannot be in one swarm with this node, if it cannot."""
    if theirs == CURRENT.version:
        return None
    older, newer = sorted((max(1, theirs), CURRENT.version))
    return (
        f"one of these two nodes runs version {older} of the rules, and the other {newer}; upgrade the older"
    )
