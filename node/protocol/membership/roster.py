"""Who is a member, who may become one, and who is dropped."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from dgrpo.node.protocol.chain.rules import Rules
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.membership.invites import Ticket, proven_ticket
from dgrpo.node.protocol.messages.signed import Signed
from dgrpo.node.protocol.messages.wire import Reason, Refused
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.manifest import MAX_MEMBERS

# The body of a leave whose signer does not mean to come back.
FOR_GOOD = b"for good"
# A missed round counts against a member until it has been present for this many.
ROUNDS_TO_FORGIVE = 40
# Each departure adds rounds to a peer's penalty, which runs down by one each round. A peer may rejoin while
# its penalty is within the allowance, so a few returns are free and more are spaced out.
LEAVE_PENALTY, DROP_PENALTY, PENALTY_ALLOWANCE = 50, 200, 600


@dataclass(frozen=True)
class Roster:
    genesis: Genesis
    # Sorted, which fixes the deal and the order of proposers.
    members: tuple[PeerId, ...]
    # The last round of each former member. They need no new invite.
    departed: Mapping[PeerId, int] = field(default_factory=dict)
    # How many rounds in a row each member has missed.
    missed: Mapping[PeerId, int] = field(default_factory=dict)
    ticket_uses: Mapping[Ticket, int] = field(default_factory=dict)
    # The rounds of each peer's strikes that have not lapsed. Leaving does not clear them.
    strikes: Mapping[PeerId, tuple[int, ...]] = field(default_factory=dict)
    # The last round of each peer that was put out for good.
    evicted: Mapping[PeerId, int] = field(default_factory=dict)
    # Then the members may invite, whatever the manifest says.
    founder_gone: bool = False
    # The members of which no block has held a report yet. They do not vote, or count toward the quorum.
    newcomers: frozenset[PeerId] = frozenset()
    # The rounds that each member still has to be present for, until its misses are forgiven.
    unforgiven: Mapping[PeerId, int] = field(default_factory=dict)
    # The round in which each peer's penalty runs out.
    penalties: Mapping[PeerId, int] = field(default_factory=dict)
    # The last round of each peer that the founder put out for good.
    removed: Mapping[PeerId, int] = field(default_factory=dict)

    @cached_property
    def voters(self) -> tuple[PeerId, ...]:
        return tuple(each for each in self.members if each not in self.newcomers)

    @cached_property
    def welcome(self) -> frozenset[PeerId]:
        """The members, and the former members that may return."""
        return frozenset({*self.members, *self.departed} - {*self.evicted, *self.removed})

    def barred_until(self, peer: PeerId) -> int:
        """Return the last round in which a peer's request to join is refused for its penalty."""
        return -1 if peer in self.members else self.penalties.get(peer, 0) - PENALTY_ALLOWANCE

    def knows(self, peer: PeerId) -> bool:
        return peer in self.members or peer in self.departed

    def may_invite(self, peer: PeerId) -> bool:
        """Return whether a peer's invites count. Keys cost nothing, so it is trusted to keep liars few."""
        if peer == self.genesis.founder:
            return peer not in self.evicted
        return (self.genesis.manifest.inviters == "members" or self.founder_gone) and peer in self.members

    def admit(self, peer: PeerId, credential: bytes) -> Ticket | None:
        """Return the ticket that joining would spend, if any. Raises Refused if the peer may not join."""
        manifest = self.genesis.manifest
        if self.knows(peer) or manifest.admission == "open":
            return None
        if manifest.admission == "allowlist":
            if peer not in manifest.allowlist:
                raise Refused(Reason.STRANGER, f"{peer} is not on this swarm's allowlist")
            return None
        ticket = proven_ticket(credential, self.genesis.swarm, peer)
        if not self.may_invite(ticket.inviter):
            raise Refused(
                Reason.STRANGER, f"the invite's maker may not invite (inviters = {manifest.inviters})"
            )
        if self.ticket_uses.get(ticket, 0) >= ticket.uses:
            raise Refused(Reason.STRANGER, "the invite is used up; ask for another")
        return ticket

    def require_not_banned(self, peer: PeerId, round_number: int) -> None:
        if round_number > self.removed.get(peer, round_number):
            raise Refused(Reason.STRANGER, f"the founder removed this key in round {self.removed[peer]}")
        if round_number > self.evicted.get(peer, round_number):
            raise Refused(Reason.STRANGER, f"this key was evicted in round {self.evicted[peer]}")

    def joined_by(self, join: Signed, rules: Rules) -> "Roster":
        """Return the roster with a request to join granted. Raises Refused."""
        self.require_not_banned(join.signer, join.height.round)
        if join.signer in self.members or len(self.members) >= MAX_MEMBERS:
            raise Refused(Reason.SURPLUS, "the joiner is a member already, or the roster is full")
        if join.height.round <= self.departed.get(join.signer, -1):
            raise Refused(Reason.OTHER_ROUND, "a request to join is from before its signer left")
        if join.height.round <= self.barred_until(join.signer):
            raise Refused(Reason.EARLY, "the joiner has left or been dropped too often")
        uses = dict(self.ticket_uses)
        if ticket := self.admit(join.signer, join.join_request.credential):
            uses[ticket] = uses.get(ticket, 0) + 1
        members = tuple(sorted((*self.members, join.signer)))
        newcomers = self.newcomers | {join.signer} if rules.has_newcomers else self.newcomers
        return replace(self, members=members, newcomers=newcomers, ticket_uses=uses)

    def without(self, peer: PeerId, round_number: int) -> "Roster":
        """Return the roster after the founder has removed a peer. Raises Refused if it cannot."""
        if peer == self.genesis.founder:
            raise Refused(Reason.MALFORMED, "the founder cannot remove itself; `dgrpo-node leave` does that")
        if peer not in self.welcome:
            raise Refused(Reason.MALFORMED, f"{short(peer)} is not in this swarm, or is out for good already")
        if self.voters == (peer,):
            raise Refused(Reason.MALFORMED, f"{short(peer)} is the only voter, and a swarm needs one")
        return replace(
            self,
            members=tuple(each for each in self.members if each != peer),
            newcomers=self.newcomers - {peer},
            departed={**self.departed, peer: round_number},
            # Nothing says which invite it holds, and with that it could come back under a new key.
            ticket_uses={ticket: ticket.uses for ticket in self.ticket_uses},
            removed={**self.removed, peer: round_number},
        )

    def struck(self, round_number: int, cheats: Mapping[PeerId, int]) -> "Roster":
        """Return the roster with a strike for each cheat in the round given, and at most one a round."""
        oldest = round_number - self.genesis.manifest.strike_rounds + 1
        strikes = {peer: {at for at in rounds if at >= oldest} for peer, rounds in self.strikes.items()}
        for peer, at in cheats.items():
            strikes.setdefault(peer, set()).add(at)
        return replace(self, strikes={peer: tuple(sorted(at)) for peer, at in strikes.items() if at})

    def after_round(
        self, round_number: int, absent: Collection[PeerId], leaving: Collection[PeerId], rules: Rules
    ) -> "Roster":
        """Return the next round's roster, without those who left, missed too many or are evicted."""
        manifest, voters = self.genesis.manifest, set(self.voters)
        missed = {each: self.missed.get(each, 0) + 1 for each in self.members if each in absent}
        unforgiven = {
            each: self.unforgiven.get(each, 0) + (ROUNDS_TO_FORGIVE if each in absent else -1)
            for each in (self.members if rules.limits_absence else ())
        }
        cheats = {each for each in self.members if len(self.strikes.get(each, ())) >= manifest.max_strikes}
        dropped = {
            each
            for each in missed
            if missed[each] >= manifest.max_missed
            or unforgiven.get(each, 0) > ROUNDS_TO_FORGIVE * (manifest.max_missed - 1)
        }
        # A voter must be left to admit others, so the swarm rests with its roster until they return.
        cheats = set() if cheats >= voters else cheats
        going = cheats if {*dropped, *leaving, *cheats} >= voters else {*dropped, *leaving, *cheats}
        penalties = {peer: until for peer, until in self.penalties.items() if until > round_number}
        for each in going - cheats if rules.limits_absence else ():
            added = DROP_PENALTY if each in dropped else LEAVE_PENALTY
            penalties[each] = penalties.get(each, round_number) + added
        return replace(
            self,
            members=tuple(each for each in self.members if each not in going),
            newcomers=self.newcomers - going,
            departed={**self.departed, **dict.fromkeys(going, round_number)},
            missed={each: count for each, count in missed.items() if each not in going},
            unforgiven={each: count for each, count in unforgiven.items() if count > 0 and each not in going},
            penalties=penalties,
            evicted={**self.evicted, **dict.fromkeys(sorted(cheats), round_number)},
        )
