"""Tells the operator what a block changed: strikes, anchors, refills and the roster."""

from collections.abc import Sequence

from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.refill import GIVING_UP
from dgrpo.node.protocol.consensus.blocks import Block
from dgrpo.node.protocol.context import Context
from dgrpo.node.protocol.effects import Level
from dgrpo.node.protocol.membership.roster import Roster
from dgrpo.node.protocol.messages.results import FalseSlot
from dgrpo.node.swarm.deal import Slot
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.records import Score, Verdict

_FIX_REWARD = "a reward must be the same on every member, so mend it and start again"
_FIX_PIECE = "either too many lie, or a machine is faulty, which `dgrpo-node doctor` checks"


class EventLog:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._round = 0
        # The last reward of this round on which the members differed.
        self._dispute = ""
        # The last piece of this round on which they differed, with no member left to ask.
        self._deadlock = ""
        # The peers whose weights were last reported to differ from this node's.
        self._diverged: set[PeerId] = set()

    def announce(self, chain: Chain, block: Block, following: Chain, weights_digest: bytes) -> None:
        """Log what a block changed. `weights_digest` is of this node's weights before the block."""
        if following.halted_at is not None:
            # Nothing else in that block takes effect.
            return
        self._round, result = chain.height.round, chain.result(block)
        for peer, strike in sorted(result.strikes.items()):
            count, most = len(following.roster.strikes[peer]), chain.manifest.max_strikes
            message = (
                f"{self._name(peer)} has strike {count} of {most} in round {self._round} ({strike.cause})"
            )
            self._log("warning", "strike", peer, message, cause=strike.cause, strikes=count)
        if source := result.anchor:
            message = f"round {self._round} is anchored on the weights of {self._name(source)}"
            self._log("info", "anchor", source, message)
        if not chain.refill:
            self._dispute = self._deadlock = ""
        self._announce_dispute(chain, block)
        self._announce_pieces(chain, block)
        self._announce_refill(chain, following)
        self._announce_roster(chain, block, following.roster)
        self._announce_amendment(block, following)
        self._announce_divergence(chain, block, weights_digest)

    def giving_up(self, restarts: int, round_number: int) -> str:
        """Return the message with which a node gives up on a round."""
        if self._deadlock:
            return f"{restarts} tries at round {round_number} have failed, since {self._deadlock}"
        if self._dispute:
            return (
                f"{restarts} tries at round {round_number} have failed, since {self._dispute}; {_FIX_REWARD}"
            )
        return GIVING_UP.format(restarts=restarts, round=round_number)

    def _announce_dispute(self, chain: Chain, block: Block) -> None:
        """Name a row on whose reward the reports differ, if that left its contribution without an outcome."""
        reports = chain.counted_reports(block).values()
        for sender in sorted(chain.awaited - chain.outcomes(block).keys()):
            marked = [
                verdict.scores
                for each in reports
                if (verdict := each.verdicts.get(sender)) and verdict.scores
            ]
            if marked and self._note_dispute(
                sender, chain.deal(self._context.setup.row_count)[sender], marked
            ):
                return

    def _note_dispute(
        self, peer: PeerId | None, slots: Sequence[Slot], marked: Sequence[Sequence[Score]]
    ) -> bool:
        """Name the first slot to which members gave different rewards. Return whether there is one."""
        for slot, *scores in zip(slots, *marked, strict=False):
            rewards: set[object] = {each.reward for each in scores}
            # Equal rewards may come of unequal parts.
            if len(rewards := rewards if len(rewards) > 1 else {each.parts for each in scores}) > 1:
                listed = " and ".join(sorted(map(str, rewards))[:4])
                self._dispute = (
                    f"members give a completion of training row {slot.row + 1} the rewards {listed}"
                )
                self._log(
                    "warning", "dispute", peer, f"in round {self._round}, {self._dispute}", row=slot.row + 1
                )
                return True
        return False

    def _announce_pieces(self, chain: Chain, block: Block) -> None:
        """Name the senders that the results refuse, and the pieces on which they differ."""
        manifest, result = chain.manifest, chain.result(block)
        for sender, false in sorted(result.settlement.refused.items()):
            self._context.log("warning", false_slot_notice(manifest, sender, false))
        signed = {each.signer: each.results for each in block.results}
        for piece, results in chain.sharing.results_by_piece(signed) if chain.sharing else ():
            if not piece.asked or len(set(results.values())) < 2:
                continue
            slots = chain.slots(self._context.setup.row_count)[piece.slots(manifest).start :]
            if not self._note_dispute(None, slots, [each.scores for each in results.values() if each.scores]):
                differ = f"{', '.join(map(self._name, sorted(results)))} differ on {piece.name}"
                self._log("warning", "dispute", None, f"in round {self._round}, {differ}")
                if result.progress.restarts > chain.progress.restarts:
                    self._deadlock = f"{differ}, and no member is left to settle it; {_FIX_PIECE}"

    def _announce_refill(self, chain: Chain, following: Chain) -> None:
        if not following.refill:
            return
        if following.refill.restarts > chain.progress.restarts:
            message = f"every member has failed round {self._round}; starting over with doubled deadlines"
            self._log("warning", "restart", None, message)
        heirs = ", ".join(map(self._name, sorted(following.awaited)))
        if slots := sum(map(bool, following.refill.owners)):
            message = f"round {self._round} lacks {slots} completions; {heirs} will refill them"
            self._log("info", "refill", None, message, slots=slots)
        elif (
            chain.computes
            and chain.sharing
            and following.sharing
            and chain.sharing.step == following.sharing.step
        ):
            pieces = sum(not each.settled for each in following.sharing.pieces)
            message = f"round {self._round} has {pieces} of its pieces unsettled; {heirs} will compute them"
            self._log("info", "escalation", None, message, pieces=pieces)

    def _announce_roster(self, chain: Chain, block: Block, roster: Roster) -> None:
        leavers = {leave.signer for leave in block.leaves}
        for peer in sorted(set(chain.members) ^ set(roster.members)):
            if peer in roster.evicted:
                event, what = "evicted", "was evicted for cheating"
            elif peer in roster.removed:
                event, what = "removed", "was removed by the founder"
            elif peer in roster.members:
                event, what = "joined", "joined"
            elif peer in leavers:
                event, what = "left", "left"
            else:
                event, what = "dropped", "was dropped for missing rounds"
            message = f"{self._name(peer)} {what} in round {self._round}"
            self._log("warning" if event == "evicted" else "info", event, peer, message)

    def _announce_amendment(self, block: Block, following: Chain) -> None:
        if block.amendment:
            text = following.amendments.agreed[-1].amendment.text
            self._log(
                "info", "amendment", None, f"round {self._round} agreed on the founder's amendment: {text}"
            )
        if following.is_stopped:
            self._log(
                "info",
                "stop",
                None,
                f"the founder has stopped the swarm, and round {self._round} is its last",
            )

    def _announce_divergence(self, chain: Chain, block: Block, weights_digest: bytes) -> None:
        manifest, reported = chain.manifest, block.reported
        if manifest.heterogeneous or manifest.measures_drift:
            return
        differing = {peer for peer, report in reported.items() if report.weights_digest != weights_digest}
        if newly := differing - self._diverged:
            why = "in native arithmetic, equal weights need like hardware, software and --threads"
            if manifest.allows_exact:
                why = "in exact arithmetic that is a lie or a faulty machine, and `replay` checks this one"
            names = ", ".join(map(short, sorted(newly)))
            self._context.log("warning", f"the weights of {names} differ from this node's; {why}")
        self._diverged = differing | (self._diverged - reported.keys())

    def _name(self, peer: PeerId) -> str:
        return "this node" if peer == self._context.me else short(peer)

    def _log(self, level: Level, event: str, peer: PeerId | None, message: str, **more: object) -> None:
        about = {"peer_id": peer, "name": short(peer)} if peer else {}
        self._context.log(level, message, event=event, round=self._round, **about, **more)


def refusal_notice(sender: PeerId, verdict: Verdict) -> str:
    return f"refused the contribution of {short(sender)}: {verdict.cause}"


def false_slot_notice(manifest: Manifest, sender: PeerId, false: FalseSlot) -> str:
    return refusal_notice(sender, Verdict(b"", cause=false_slot_cause(manifest, false)))


def false_slot_cause(manifest: Manifest, false: FalseSlot) -> str:
    prompt, sample = divmod(false.slot, manifest.grpo.group)
    return f"it fails the {false.check} check at prompt {prompt}, sample {sample}"


def eviction_notice(roster: Roster, me: PeerId) -> str:
    """Return the message with which an evicted node ends."""
    rounds = ", ".join(map(str, roster.strikes.get(me, ())))
    advice = "`calibrate` shows whether this machine needs more slack"
    if roster.genesis.manifest.allows_exact:
        advice = "`doctor` checks this machine's arithmetic"
    return (
        f"this node was evicted in round {roster.evicted[me]}, for cheating in rounds {rounds}; "
        f"`dgrpo-node replay` checks the evidence, and {advice}"
    )


def removal_notice(roster: Roster, me: PeerId) -> str:
    """Return the message with which a removed node ends."""
    return (
        f"the founder removed this node after round {roster.removed[me]}; "
        "`dgrpo-node export` and `dgrpo-node fork` still take the weights that it holds"
    )


def halt_notice(chain: Chain, *, rolled_back: bool) -> str:
    """Return the message with which a node ends once the members have agreed to halt."""
    where = "this node" if rolled_back else "any member that was there"
    return (
        f"the members agreed to halt on the alarm of round {chain.height.round - 1}, and {where} holds the "
        f"last good round, {chain.halted_at}; go on from there with `dgrpo-node fork --set KEY=VALUE`"
    )
