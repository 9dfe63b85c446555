"""Watches every effect of every host, checks the invariants, and counts what a schedule reaches."""

from collections import Counter

from dgrpo.node.errors import Finished
from dgrpo.node.protocol import effects
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.messages.signed import Height, Kind
from dgrpo.node.store.retention import HOLD_TIMES
from support.simulator.model import trained_alone


class Violation(AssertionError):
    pass


class Observer:
    def __init__(self, world):
        self._world = world
        self.counts = Counter()
        # By height: the roster, and the block that an honest member has committed.
        self.rosters = {Height(0): Chain.founded(world.genesis).roster}
        self.blocks = {}
        self.last_round = 0
        # Whether honest members may end with an error, which the scenario then checks itself.
        self.allows_errors = False
        # With more liars than the rosters tolerate, only what holds for any number of them is checked.
        self.is_outnumbered = False
        self._signed = {}
        self._anchored = []
        self._learned = {}
        self._changes = {}
        self._alone = trained_alone(world.manifest, self._changes)

    def see(self, host, effect):
        if isinstance(effect, effects.Append):
            self.rosters.setdefault(effect.following.height, effect.following.roster)
            for each in effect.following.amendments.agreed:
                self._changes.setdefault(each.round, each.amendment.settings)
        if not host.conduct.is_honest:
            return
        match effect:
            case effects.Send(message) if message.kind not in (Kind.JOIN, Kind.AMENDMENT):
                place = message.signer, message.height, message.kind, message.view
                is_first = self._signed.setdefault(place, message.digest) == message.digest
                self.require(is_first, f"{host} signed twice: two of {message.kind.name} at {message.height}")
            case effects.Append(chain, commit, following) if not self.is_outnumbered:
                self._see_block(chain, commit.block, following)
            case effects.SkipTo():
                verified = host.round_before_load
                self.require(
                    verified in (None, *host.disk.set_aside), f"{host} lost round {verified} in a skip"
                )
                self.counts["skips"] += 1
            case effects.Exit(error) if error and not (self.allows_errors or self.is_outnumbered):
                is_removed = any(host.peer_id in each.removed for each in self.rosters.values())
                is_agreed = host.chain.halted_at is not None or is_removed
                is_halt = isinstance(error, Finished) and is_agreed
                self.require(
                    is_halt or self._may_ask_for_trust(host, error), f"the honest {host} ended: {error}"
                )

    def trained(self, host, round_number, weights):
        manifest = self._world.manifest
        if not host.conduct.is_honest or manifest.heterogeneous:
            return
        if self.is_outnumbered and (manifest.replicas != "all" or not manifest.checks_seeds):
            return
        while manifest.checks_seeds and len(self._learned) <= round_number:
            self._learned[len(self._learned)] = next(self._alone).learned
        expected = self._learned.setdefault(round_number, weights.learned)
        self.require(weights.learned == expected, f"{host} has other weights after round {round_number}")

    def pruned(self, host, first_before):
        """Check a host's ledger after its retention has been applied."""
        first, kept = host.disk.ledger.first_round(), host.retention.rounds
        self.counts["prunings"] += first > first_before
        is_within = first == first_before or (kept and first <= host.round + 1 - kept)
        self.require(is_within, f"{host} pruned rounds that its retention keeps")

    def require(self, holds, otherwise):
        if not holds:
            raise Violation(f"seed {self._world.seed}, at {self._world.now:.2f} s: {otherwise}")

    def _may_ask_for_trust(self, host, error):
        """Return whether the host asks for trust after a gap that no member had to keep the rounds of."""
        if "--trust" not in str(error):
            return False
        self.counts["requests for trust"] += 1
        chain, others = host.chain, [each for each in self._world.honest if each is not host]
        gap, caps = (
            self.last_round - chain.height.round,
            [HOLD_TIMES * each.retention.rounds for each in others],
        )
        # A member keeps nothing for a node that has yet to join, or from before its own last skip.
        holders = [
            each
            for each in others
            if each.skipped_to <= chain.height.round and each.round > chain.height.round
        ]
        is_known = any(each.chain.roster.knows(host.peer_id) for each in holders)
        anchors = self._anchors_since(chain.height.round)
        return (
            not is_known
            or gap + chain.genesis.manifest.max_missed + 1 >= min(filter(None, caps), default=0)
            or anchors > 2 * HOLD_TIMES
        )

    def _anchors_since(self, round_number):
        return sum(each >= round_number for each in self._anchored)

    def _see_block(self, chain, block, following):
        if chain.height in self.blocks:
            self.require(self.blocks[chain.height].digest == block.digest, f"a fork at {chain.height}")
            return
        self.blocks[chain.height] = block
        self.last_round = max(self.last_round, following.height.round - 1)
        if following.halted_at is not None:
            self.counts["halts"] += 1
            return
        result, roster = chain.result(block), following.roster
        honest = [host for host in self._world.honest if host.peer_id in result.strikes]
        self.require(not honest, f"the honest {honest} struck at {chain.height}")
        self._anchored += [chain.height.round] * bool(result.anchor)
        self.require(
            not any(host.peer_id in roster.evicted for host in self._world.honest), "an honest eviction"
        )
        gone, leavers = set(chain.members) - set(roster.members), {each.signer for each in block.leaves}
        self.counts.update(
            rounds=not following.refill,
            refills=bool(following.refill) and not following.computes,
            escalations=chain.computes and following.computes and not result.settlement.step,
            steps_shared=bool(result.settlement.step),
            strikes=len(result.strikes),
            evictions=len(gone & roster.evicted.keys()),
            joins=len(block.joins),
            leaves=len(gone & leavers),
            drops=len(gone - leavers - roster.evicted.keys() - roster.removed.keys()),
            amendments=bool(block.amendment),
            anchors=bool(result.anchor),
        )
