"""Runs agreement for one height: gives it blocks, judgments and time, and signs what it asks for."""

from dgrpo.node.protocol.consensus.agreement import Action, Agreement, Proposal, Step, Timeout
from dgrpo.node.protocol.consensus.blocks import VOTE_KINDS, Block, encode_proposal, encode_vote, make_block
from dgrpo.node.protocol.messages.signed import Kind
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.protocol.round.turn import show_wait
from dgrpo.node.protocol.round.validation import Validation
from dgrpo.node.protocol.sync.offers import vouches_for_false_snapshot

SHORTEST_STEP = 0.1
_FALSE_SNAPSHOT = (
    "it vouches for a snapshot that is not this node's; either its reporters lie, or the swarm is native "
    "and their hardware, software or --threads are unlike this node's"
)


class Voting:
    def __init__(self, parts: Parts, validation: Validation) -> None:
        self._parts = parts
        self._context = parts.context
        self._pool = parts.inbox.pool
        self._validation = validation
        self._has_started = False
        self._timers: dict[Timeout, float] = {}
        self._judged: set[bytes] = set()
        # This member's latest block, and the view that it was drafted for.
        self._draft: bytes | None = None
        self._drafted_view = -1

    def vote(self) -> bool:
        """Propose and vote as far as is possible now. Only a commit ends this step, so it returns False."""
        pool, agreement = self._pool, self._pool.agreement
        assert agreement, "only a voter votes"
        if not self._has_started:
            self._has_started = True
            pool.actions += agreement.start()
        while True:
            self._expire_timers(agreement)
            if agreement.view > self._drafted_view and agreement.proposer(agreement.view) == self._context.me:
                self._draft = self._draft_block()
                self._drafted_view = agreement.view if self._draft else self._drafted_view
            self._judge_blocks(agreement)
            if not pool.actions:
                show_wait(
                    self._context,
                    pool.chain,
                    "agreement",
                    {*pool.latest_voters(), *pool.chain.roster.newcomers},
                )
                return False
            while pool.actions:
                self._carry_out(pool.actions.popleft())

    def _carry_out(self, action: Action) -> None:
        outbox = self._parts.outbox
        if isinstance(action, Timeout):
            self._timers[action] = self._context.now + self._seconds_for(action.view)
        elif isinstance(action, Proposal):
            block = self._pool.blocks[action.value]
            assert block, "only a block that was judged valid is proposed"
            outbox.broadcast(Kind.PROPOSAL, encode_proposal(block, action.valid_view), action.view)
        else:
            outbox.broadcast(VOTE_KINDS[action.step], encode_vote(action.value), action.view)

    def _seconds_for(self, view: int) -> float:
        """Return how long a step may take. A first proposer that keeps failing is soon passed over."""
        patience, agreement = self._parts.proposer_patience, self._pool.agreement
        if view == 0 and agreement:
            return max(SHORTEST_STEP, patience.grace_for([agreement.proposer(0)], self._context.now))
        return patience.grace * (view + 1)

    def _expire_timers(self, agreement: Agreement) -> None:
        for timeout, deadline in list(self._timers.items()):
            if self._context.has_reached(deadline):
                del self._timers[timeout]
                actions = agreement.expire(timeout)
                if actions and timeout == Timeout(0, Step.PROPOSE):
                    self._parts.proposer_patience.charge(
                        [agreement.proposer(0)], self._seconds_for(0), self._context.now
                    )
                self._pool.actions += actions

    def _draft_block(self) -> bytes | None:
        """Make a block of what the pool holds, or none while results that its reports name are pulled.

        It is judged like any other before it is proposed.
        """
        pool, chain, inbox = self._pool, self._pool.chain, self._parts.inbox
        faults = pool.faults(chain.work_kind) + pool.faults(Kind.REPORT)
        faults += filter(chain.can_strike_for, inbox.double_votes.values())
        block = make_block(chain.parent, pool.sound_reports(), faults)
        if chain.computes:
            named = {(sender, outcome.digest) for sender, outcome in chain.outcomes(block).items()}
            if (results := pool.find(Kind.RESULTS, named)) is None:
                return None
            block = make_block(block.parent, block.reports, faults, results=results)
        if chain.result(block).ends_round:
            joins, leaves = inbox.admissible_joins(), list(pool.firsts(Kind.LEAVE).values())
            amendment = inbox.amendment.admissible(chain, joins, self._context.now)
            block = make_block(
                block.parent, block.reports, faults, joins, leaves, results=block.results, amendment=amendment
            )
        pool.consider(block)
        self._judged.discard(block.digest)
        return block.digest

    def _judge_blocks(self, agreement: Agreement) -> None:
        for digest, block in self._pool.blocks.items():
            if digest not in self._judged and (valid := self._is_valid(block)) is not None:
                self._judged.add(digest)
                is_own = valid and digest == self._draft
                self._pool.actions += agreement.offer(digest) if is_own else agreement.judge(digest, valid)

    def _is_valid(self, block: Block | None) -> bool | None:
        """Return None while the block's contributions are still being pulled or checked."""
        if block is None:
            return False
        chain, model = self._pool.chain, self._parts.model
        contributions = self._pool.contributions_for(block)
        if contributions is None or (checked := self._validation.result(block, contributions)) is None:
            return None
        error = checked.error
        if not error and vouches_for_false_snapshot(chain, block, model.digests):
            error = _FALSE_SNAPSHOT
        if error:
            self._parts.objection = error
            self._context.log("warning", f"voting against a block of round {chain.height.round}: {error}")
        return not error
