"""The state that the ledger's blocks add up to, and the rules that a next block must meet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from dgrpo.node.protocol.chain.amendments import Agreed, Amendments
from dgrpo.node.protocol.chain.anchors import NO_ANCHORS, Anchors, is_adopted
from dgrpo.node.protocol.chain.halting import is_agreed, last_good_round
from dgrpo.node.protocol.chain.outcome import Outcomes, outcome_of
from dgrpo.node.protocol.chain.pieces import replicas_among
from dgrpo.node.protocol.chain.refill import Refill
from dgrpo.node.protocol.chain.rules import CURRENT, Rules, rules_of
from dgrpo.node.protocol.chain.sharing import Dealer, Settlement, Sharing
from dgrpo.node.protocol.chain.speeds import Speeds, dealt_speeds, owners_by_speed, speeds_after
from dgrpo.node.protocol.chain.strikes import EQUIVOCATION, Strike, strikes_of
from dgrpo.node.protocol.consensus.blocks import Block, Commit, Fault, decode_commit, encode_vote
from dgrpo.node.protocol.consensus.quorum import quorum
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.membership.roster import FOR_GOOD, Roster
from dgrpo.node.protocol.messages import limits
from dgrpo.node.protocol.messages.bodies import Report
from dgrpo.node.protocol.messages.signed import AGREEMENT_KINDS, Height, Kind, Signed
from dgrpo.node.protocol.messages.wire import Reason, Refused
from dgrpo.node.swarm.deal import Deal, Slot, round_slots, shares_of
from dgrpo.node.swarm.identity import PeerId
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.records import Verdict
from dgrpo.proto.v1 import swarm_pb2 as pb

# A joiner trails the members a little, so its request stays good for this many rounds. So does an amendment.
JOIN_WINDOW = 8


@dataclass(frozen=True)
class PassResult:
    """What the reports of one pass come to."""

    outcomes: Outcomes
    strikes: Mapping[PeerId, Strike]
    # The member whose weights all take before this round's update.
    anchor: PeerId | None
    speeds: Speeds
    # Where the round stands after it. `sharing` is None once the update is over, or if it is not shared.
    progress: Refill
    sharing: Sharing | None = None
    settlement: Settlement = field(default_factory=Settlement)

    @property
    def ends_round(self) -> bool:
        return not (self.sharing or any(self.progress.owners))


@dataclass(frozen=True)
class Chain:
    """The state after some blocks. It never changes: `after` returns the next one."""

    # The height to be agreed next, the digest of the block before it, and its members.
    height: Height
    parent: bytes
    roster: Roster
    amendments: Amendments
    # In any pass of a round but the first.
    refill: Refill | None = None
    anchors: Anchors = NO_ANCHORS
    speeds: Speeds = field(default_factory=dict)
    # The last good round, once the members have agreed to halt. No block follows that.
    halted_at: int | None = None
    # The version of the rules that the last block named. No later block may name an earlier one.
    rules_version: int = 1
    # In any pass but the first of a round whose update is shared.
    open_sharing: Sharing | None = None

    @classmethod
    def founded(cls, genesis: Genesis) -> "Chain":
        return cls(
            Height(0), genesis.swarm, Roster(genesis, (genesis.founder,)), Amendments(genesis.manifest)
        )

    @property
    def genesis(self) -> Genesis:
        return self.roster.genesis

    @property
    def manifest(self) -> Manifest:
        """The settings of the open round: the founding ones, as amended."""
        return self.amendments.manifest

    @property
    def is_stopped(self) -> bool:
        """Whether the round that the founder named as the last is over. No block follows that."""
        return self.height.round > self.amendments.last_round

    @property
    def members(self) -> tuple[PeerId, ...]:
        return self.roster.members

    @property
    def voters(self) -> tuple[PeerId, ...]:
        """The members that propose and vote. The others have yet to get a report into a block."""
        return self.roster.voters

    @property
    def quorum(self) -> int:
        return quorum(len(self.voters))

    def voters_after(self, block: Block) -> tuple[PeerId, ...]:
        """Return the voters with the newcomers whose reports this block holds, which count in it already."""
        if not self.roster.newcomers:
            return self.members
        voters = tuple(each for each in self.members if each in block.reported or each in self.voters)
        # Or a liar who is quicker than the other founding members would be one of only two voters.
        enough = min(self.manifest.min_members, len(self.members))
        return voters if len(voters) >= enough else self.voters

    def counted_reports(self, block: Block) -> dict[PeerId, Report]:
        voters = self.voters_after(block)
        return {reporter: report for reporter, report in block.reported.items() if reporter in voters}

    @cached_property
    def sharing(self) -> Sharing | None:
        """Where the round's shared update stands, or None if each member computes all of it."""
        manifest, members = self.manifest, self.members
        if self.refill or not self.height.round or not rules_of(self.rules_version).shares_update:
            return self.open_sharing
        is_shared = replicas_among(manifest, len(members)) < len(members)
        return Sharing((None,) * manifest.slots, frozenset(members)) if is_shared else None

    @cached_property
    def progress(self) -> Refill:
        """Who has each slot in this pass, and who has failed in this round."""
        if self.refill:
            return self.refill
        manifest, members, speeds = self.manifest, self.members, self.speeds
        if self.sharing:
            speeds = dealt_speeds(speeds, members)
            members = tuple(each for each in members if speeds[each]) or members
        return Refill(tuple(owners_by_speed(manifest, self.height.round, members, speeds)))

    @cached_property
    def computes(self) -> bool:
        """Whether members compute pieces in this pass, and send results in place of contributions."""
        return bool(self.sharing) and not any(self.progress.owners)

    @property
    def work_kind(self) -> Kind:
        """The kind of message that this pass's reports are about."""
        return Kind.RESULTS if self.computes else Kind.CONTRIBUTION

    @cached_property
    def awaited(self) -> set[PeerId]:
        """The members that this pass waits for: those with work, or all in an unshared round's first."""
        if self.sharing and self.computes:
            return {member for piece in self.sharing.pieces for member in piece.asked}
        owners = {owner for owner in self.progress.owners if owner}
        if self.refill:
            return owners
        # A newcomer is a little behind at first, and would be dropped before it had caught up.
        return owners | self.roster.newcomers if self.sharing else set(self.members)

    @property
    def first_proposer(self) -> int:
        """The place among the voters of the first to propose. It rotates, and passes over the too slow."""
        voters, turn = self.voters, sum(self.height)
        speeds = dealt_speeds(self.speeds if self.sharing else {}, voters)
        able = [place for place, each in enumerate(voters) if speeds[each]] or range(len(voters))
        return able[turn % len(able)]

    @property
    def anchor_source(self) -> PeerId | None:
        """The member that is to offer an anchor in this pass, if any. A liar cannot time its own turn."""
        due = self.anchors.due and not self.refill
        return self.members[self.anchors.tries % len(self.members)] if due else None

    @property
    def measures_drift(self) -> bool:
        """Whether this pass's contributions carry drift probes."""
        return self.manifest.measures_drift and not self.refill

    def reportable(self, verdicts: Mapping[PeerId, Verdict]) -> Mapping[PeerId, Verdict]:
        """Return verdicts as a report holds them. In a heterogeneous swarm it says only what was sent."""
        if not self.manifest.heterogeneous:
            return verdicts
        return {sender: Verdict(verdict.digest) for sender, verdict in verdicts.items()}

    def slots(self, row_count: int) -> list[Slot]:
        return round_slots(self.manifest, self.height.round, row_count, self.amendments.row_offset)

    def deal(self, row_count: int) -> Deal:
        """Return each member's share in this pass."""
        return shares_of(self.slots(row_count), self.progress.owners, self.members)

    def share_of(self, member: PeerId) -> int:
        """Return how many slots a member is sampling, or has sampled if pieces are being computed."""
        return (self.sharing.senders if self.sharing and self.computes else self.progress.owners).count(
            member
        )

    def size_limit(self, kind: Kind, signer: PeerId) -> int:
        """Return the most bytes that the body of such a message may have."""
        manifest = self.manifest
        match kind:
            case Kind.CONTRIBUTION:
                return limits.contribution_bytes(manifest, self.progress.owners.count(signer))
            case Kind.RESULTS:
                return limits.results_bytes(manifest)
            case Kind.REPORT:
                return limits.report_bytes(manifest, len(self.members))
            case Kind.PROPOSAL:
                return limits.block_bytes(manifest, len(self.members))
            case _:
                return limits.JOIN_BYTES

    def check_size(self, message: Signed) -> None:
        if len(message.body) > self.size_limit(message.kind, message.signer):
            raise Refused(Reason.OVERSIZED)

    def check_results(self, message: Signed) -> None:
        """Raise Refused unless a message has results for the pieces that its signer has in this pass."""
        if not (self.sharing and self.computes):
            raise Refused(Reason.MALFORMED, "this pass has no pieces")
        self.sharing.require_fitting(self.manifest, message.signer, message.results)

    def outcomes(self, block: Block) -> Outcomes:
        return self.result(block).outcomes

    def settlement(self, block: Block) -> Settlement:
        """Return what a block settles of the shared update. One that halts the swarm settles nothing."""
        return self.result(block).settlement if self.computes and not self.halts(block) else Settlement()

    def named_contributions(self, block: Block) -> dict[PeerId, bytes]:
        """Return the digest of each contribution that a block's commit holds."""
        return {} if self.computes else {sender: each.digest for sender, each in self.outcomes(block).items()}

    def result(self, block: Block) -> PassResult:
        """Return what a block's reports come to. It is worked out once, as many steps ask for it."""
        if block.digest not in self._results:
            self._results[block.digest] = self._weigh(block)
        return self._results[block.digest]

    def is_from_first_release(self, block: Block) -> bool:
        """Return whether that release, which misread some answers, founded the swarm and wrote this block."""
        return self.genesis.trial is None and block.rules.version == 1

    def halts(self, block: Block) -> bool:
        """Return whether this block halts the swarm, in which case its round is not applied."""
        calls = (report.halt for report in self.counted_reports(block).values())
        return is_agreed(self.manifest, calls, len(self.voters_after(block)))

    def with_join(self, roster: Roster, join: Signed, rules: Rules = CURRENT) -> Roster:
        """Return the roster with a joiner added. Raises Refused if its request cannot be granted now."""
        _require(join.kind == Kind.JOIN, "a request to join is of another kind")
        self.check_size(join)
        too_far = abs(join.height.round - self.height.round) > JOIN_WINDOW
        if too_far or join.join_request.last_round < self.height.round:
            raise Refused(Reason.OTHER_ROUND, "a request to join is from another round")
        joined = roster.joined_by(join, rules)
        if len(joined.members) > self.amendments.most_members:
            raise Refused(
                Reason.SURPLUS, "the roster is full, for rounds as large as the founder has made them"
            )
        return joined

    def with_joins(self, joins: Sequence[Signed], rules: Rules = CURRENT) -> Roster:
        return reduce(lambda roster, join: self.with_join(roster, join, rules), joins, self.roster)

    def with_amendment(self, roster: Roster, message: Signed) -> tuple[Roster, Amendments]:
        """Return the roster and the amendments with one more agreed. Raises Refused if it cannot be now."""
        if message.signer != self.genesis.founder:
            raise Refused(Reason.STRANGER, "only the founder may amend a swarm")
        _require(message.kind == Kind.AMENDMENT, "an amendment is of another kind")
        self.check_size(message)
        if abs(message.height.round - self.height.round) > JOIN_WINDOW:
            raise Refused(Reason.LATE, "an amendment is from another round")
        return self.amended(roster, message.body)

    def amended(self, roster: Roster, body: bytes) -> tuple[Roster, Amendments]:
        """Return the same for the body of an amendment, which the founder need not have signed yet."""
        _require(
            self.genesis.founder not in roster.evicted, "the founder has been evicted, and may not amend"
        )
        agreed = Agreed(self.height.round, body)
        amendments = self.amendments.with_agreed(agreed, len(roster.members))
        peer = agreed.amendment.remove
        return roster.without(peer, self.height.round) if peer else roster, amendments

    def can_strike_for(self, fault: Fault) -> bool:
        """Return whether two votes or proposals are recent, and their signer is not struck for them yet."""
        signer, at = fault[0].signer, fault[0].height
        is_recent = self.height.round - self.manifest.strike_rounds < at.round and at <= self.height
        return is_recent and signer in self.members and at.round not in self.roster.strikes.get(signer, ())

    def after(self, block: Block) -> "Chain":
        """Return the chain with this block added. Raises Refused if the block breaks a rule."""
        _require(block.parent == self.parent, "the block does not follow the last one")
        _require(self.halted_at is None, "the swarm has halted")
        _require(not self.is_stopped, "the founder has stopped the swarm")
        _require(block.rules.version >= self.rules_version, "the block names earlier rules than the last one")
        self._check_signers(block.reports, Kind.REPORT)
        self._check_signers(block.leaves, Kind.LEAVE)
        self._check_signers(block.results, Kind.RESULTS)
        for message in (*block.reports, *block.leaves, *block.results):
            self.check_size(message)
        for message in block.results:
            self.check_results(message)
        self._check_faults(block)
        roster, amendments = self.with_joins(block.joins, block.rules), self.amendments
        if block.amendment:
            _require(block.rules.takes_amendments, "the block's rules have no amendments")
            roster, amendments = self.with_amendment(roster, block.amendment)
        if self.height.round == 0:
            _require(len(roster.members) >= self.manifest.min_members, "too few founding members")
            return Chain(Height(1), block.digest, roster, amendments, rules_version=block.rules.version)
        _require(
            len(block.reported.keys() & self.voters) >= self.quorum, "the block has no quorum of reports"
        )
        if self.halts(block):
            # One height on, so that peers who lack this block are seen to be behind, and get it.
            height = self.height._replace(pass_number=self.height.pass_number + 1)
            last_good = last_good_round(self.manifest, height.round - 1)
            return replace(self, height=height, parent=block.digest, halted_at=last_good)
        result = self.result(block)
        _require(
            not (block.joins or block.leaves or block.amendment) or result.ends_round,
            "the roster changes only in a round's last block",
        )
        _require(
            not self.computes or _digests(block.results) == {k: v.digest for k, v in result.outcomes.items()},
            "the block's results are not the ones its reports name",
        )
        if any((leave.signer, leave.body) == (self.genesis.founder, FOR_GOOD) for leave in block.leaves):
            roster = replace(roster, founder_gone=True)
        following = self._following(block, roster)
        return replace(
            following,
            amendments=amendments,
            anchors=self._anchors_after(block, result),
            speeds=result.speeds,
            rules_version=block.rules.version,
        )

    def read_commit(self, wire: pb.Commit) -> Commit:
        """Decode a commit of this height and check it. Raises Refused."""
        commit = decode_commit(wire, self.genesis.swarm, len(self.members))
        self.check_commit(commit)
        return commit

    def check_agreed(self, commit: Commit) -> None:
        """Raise Refused unless a quorum of voters precommitted the block in one view."""
        self._check_signers(commit.precommits, Kind.PRECOMMIT)
        votes = {(vote.view, vote.body) for vote in commit.precommits}
        signers = {vote.signer for vote in commit.precommits}
        _require(
            len(signers.intersection(self.voters)) >= self.quorum, "the commit has no quorum of precommits"
        )
        _require(
            votes == {(commit.precommits[0].view, encode_vote(commit.block.digest))},
            "the precommits are not for this block in one view",
        )

    def check_commit(self, commit: Commit) -> None:
        """Raise Refused unless a quorum agreed on the block and every contribution it names is here."""
        self.check_agreed(commit)
        self._check_signers(commit.contributions, Kind.CONTRIBUTION)
        for message in commit.block.results:
            self.check_results(message)
        _require(
            _digests(commit.contributions) == self.named_contributions(commit.block),
            "the commit's contributions are not the ones its block names",
        )

    @cached_property
    def _results(self) -> dict[bytes, PassResult]:
        return {}

    def _weigh(self, block: Block) -> PassResult:
        reports, voters, source = (
            self.counted_reports(block),
            len(self.voters_after(block)),
            self.anchor_source,
        )
        reported = {reporter: report.verdicts for reporter, report in reports.items()}
        # Two signed versions void both.
        voided, refills = block.at_fault(self.work_kind), self.manifest.checks_seeds
        outcomes = {
            sender: outcome
            for sender in self.members
            if sender not in voided
            and (outcome := outcome_of(reported, sender, voters, refills=refills, rules=block.rules))
            and not (self.computes and outcome.refusal)
        }
        strikes = {
            vote.signer: Strike(EQUIVOCATION, round=vote.height.round)
            for vote, _ in block.faults
            if vote.kind in AGREEMENT_KINDS
        }
        strikes |= strikes_of(reported, outcomes, voided | block.at_fault(Kind.REPORT), voters)
        adopted = source and is_adopted(source, outcomes, reports, voters)
        speeds = self._speeds_after(block, outcomes)
        result = PassResult(
            outcomes, strikes, source if adopted else None, speeds, self._progress_after(outcomes)
        )
        return self._with_sharing(self.sharing, block, result) if self.sharing else result

    def _with_sharing(self, before: Sharing, block: Block, result: PassResult) -> PassResult:
        """Add what a pass does to the shared update: it fills slots or settles pieces, and deals the next."""
        dealer = Dealer(self.manifest, self.height.round, self.voters_after(block), result.speeds)
        progress, heard, settlement = result.progress, before.heard(result.outcomes), Settlement()
        sharing: Sharing | None
        if self.computes:
            sharing, settlement = dealer.settle(heard, {each.signer: each.results for each in block.results})
            missed = settlement.astray if sharing else settlement.astray | heard.unseen
            failed = progress.failed.union(settlement.astray, settlement.strikes)
            progress = replace(progress, failed=failed, absent=progress.absent | missed)
            if settlement.refused:
                progress = replace(progress, owners=before.senders).after(
                    self.members, (), settlement.refused, sum(self.height), self.speeds
                )
        else:
            accepted = [sender for sender, outcome in result.outcomes.items() if not outcome.refusal]
            sharing = heard.filled(self.progress.owners, accepted)
        if sharing and not any(progress.owners):
            sharing, progress = dealer.deal(sharing, progress)
        strikes = {**settlement.strikes, **result.strikes}
        return replace(result, strikes=strikes, progress=progress, sharing=sharing, settlement=settlement)

    def _following(self, block: Block, joined: Roster) -> "Chain":
        """Return the chain at the next pass or round. `joined` is the roster with the block's joiners."""
        (round_number, pass_number), result = self.height, self.result(block)
        cheats = {
            peer: round_number if each.round is None else each.round for peer, each in result.strikes.items()
        }
        roster, progress = joined.struck(round_number, cheats), result.progress
        roster = replace(roster, newcomers=roster.newcomers.difference(self.voters_after(block)))
        if not result.ends_round:
            height = Height(round_number, pass_number + 1)
            return Chain(height, block.digest, roster, self.amendments, progress, open_sharing=result.sharing)
        absent = progress.absent | (self.roster.newcomers - block.reported.keys())
        leaving = {leave.signer for leave in block.leaves}
        roster = roster.after_round(round_number, absent, leaving, block.rules)
        return Chain(Height(round_number + 1), block.digest, roster, self.amendments)

    def _anchors_after(self, block: Block, result: PassResult) -> Anchors:
        if not self.measures_drift:
            return self.anchors
        if result.anchor:
            return self.anchors.adopted(self.height.round)
        reports, voters = list(self.counted_reports(block).values()), len(self.voters_after(block))
        return self.anchors.after(self.manifest, self.height.round, reports, voters)

    def _speeds_after(self, block: Block, outcomes: Outcomes) -> Speeds:
        if self.refill or not self.manifest.deals_by_speed:
            return self.speeds
        relayed = [report.speeds for report in block.reported.values()]
        return speeds_after(self.speeds, self.members, relayed, self.awaited - outcomes.keys())

    def _progress_after(self, outcomes: Outcomes) -> Refill:
        refused = [sender for sender, outcome in outcomes.items() if outcome.refusal]
        progress = self.progress.after(
            self.members, self.awaited - outcomes.keys(), refused, sum(self.height), self.speeds
        )
        # Only checked seeds bring the same completions back.
        refills = self.height.round > 0 and self.manifest.checks_seeds
        return progress if refills else replace(progress, owners=(None,) * len(progress.owners))

    def _check_signers(self, messages: Sequence[Signed], kind: Kind) -> None:
        signers = {message.signer for message in messages}
        _require(
            len(signers) == len(messages)
            and signers <= set(self.members)
            and all(message.kind == kind and message.height == self.height for message in messages),
            f"each {kind.name.lower()} must be this round's, from a different member",
        )

    def _check_faults(self, block: Block) -> None:
        for first, second in block.faults:
            places = {(each.signer, each.height, each.kind, each.view) for each in (first, second)}
            _require(len(places) == 1 and first.digest != second.digest, "a proof shows no fault")
            if first.kind in AGREEMENT_KINDS and block.rules.strikes_double_votes:
                _require(self.can_strike_for((first, second)), "a proof of a double vote is stale")
            else:
                _require(first.kind in (self.work_kind, Kind.REPORT), "a proof of fault is of the wrong kind")
                self._check_signers([first], first.kind)
        _require(not block.at_fault(Kind.REPORT) & set(block.reported), "the block counts a void report")


def _digests(messages: Sequence[Signed]) -> dict[PeerId, bytes]:
    return {each.signer: each.digest for each in messages}


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Refused(Reason.MALFORMED, otherwise)
