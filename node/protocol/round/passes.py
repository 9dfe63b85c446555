"""One pass of a round, from the deal to the update.

A round's first pass agrees on its text. Later ones refill a share, or settle the pieces of a shared update.
"""

from dgrpo.node.errors import Halt
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.consensus.blocks import Commit
from dgrpo.node.protocol.context import Jobs, Steps
from dgrpo.node.protocol.effects import Append, BarRestart
from dgrpo.node.protocol.jobs import Apply
from dgrpo.node.protocol.messages.wire import Refused
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.protocol.round.anchoring import Anchoring
from dgrpo.node.protocol.round.spot_checks import SpotChecks
from dgrpo.node.protocol.round.sums import Sums
from dgrpo.node.protocol.round.turn import Turn
from dgrpo.node.protocol.round.validation import Validation
from dgrpo.node.protocol.round.voting import Voting
from dgrpo.node.protocol.sync.offers import vouched_file
from dgrpo.node.swarm.identity import short


class Pass:
    def __init__(self, parts: Parts) -> None:
        self.chain = parts.inbox.chain
        self.commit: Commit | None = None
        self.is_appended = False
        self._following: Chain | None = None
        self._parts = parts
        self._jobs = Jobs(parts.context)
        anchoring = Anchoring(parts, self._jobs)
        self._validation = Validation(self.chain, self._jobs, anchoring)
        self._sums, self._spot_checks = Sums(parts, self.chain), SpotChecks(parts, self.chain, self._jobs)
        turn, voting = Turn(parts, self._jobs, anchoring), Voting(parts, self._validation)
        self._turn = turn

        if parts.context.me not in self.chain.members:
            self._until_commit = Steps(parts.attendance.ask_to_join)
        elif self.chain.height.round == 0:
            self._until_commit = Steps(turn.gather_founders, voting.vote)
        else:
            self._until_commit = Steps(
                turn.compute if self.chain.computes else turn.contribute,
                turn.gather_work,
                turn.report,
                turn.gather_reports,
                voting.vote if parts.context.me in self.chain.voters else turn.await_commit,
            )
        self._after_commit = Steps(self._validate, self._gather_sums, self._append, self._update)

    def advance(self) -> bool:
        """Take the pass as far as it can go now, and return whether it is over."""
        inbox = self._parts.inbox
        # A commit may also come from a peer's ledger, which cuts this member's own part short.
        if not self.commit and not inbox.commit():
            self._parts.attendance.give_notice()
            self._sums.prefetch(inbox.pool)
            self._until_commit.advance()
        if not self.commit and inbox.commit():
            self.commit = inbox.commit()
            self._turn.note_unfinished()
            self._jobs.cancel()
        return bool(self.commit) and self._after_commit.advance()

    def cancel_jobs(self) -> None:
        self._jobs.cancel()
        self._sums.cancel()

    def _validate(self) -> bool:
        """Halt on a false commit. It means that more than f members lie, so nothing safe is left to do."""
        assert self.commit
        try:
            self._following = self._following or self.chain.after(self.commit.block)
        except Refused as refusal:
            raise self._halt(f"is bad: {refusal}") from None
        block = self.commit.block
        is_old = self.chain.is_from_first_release(block) and self._takes_its_word()
        checked = self._validation.result(block, self.commit.contributions, takes_rewards=is_old)
        if checked and checked.error:
            raise self._halt_on_false(checked.error)
        return checked is not None

    def _gather_sums(self) -> bool:
        """Fetch or compute each sum of the step that the commit ends, if it ends one."""
        assert self.commit
        checked = self._sums.gather(self.commit.block, is_trusted=self._takes_its_word())
        if checked and checked.error:
            raise self._halt_on_false(checked.error)
        return checked is not None

    def _takes_its_word(self) -> bool:
        """Return whether this member is at work in the round, or those whom it trusts have agreed on it."""
        parts, commit = self._parts, self.commit
        assert commit
        if self._has_own_work() or parts.took_part_in == self.chain.height.round:
            return True
        return parts.discovery.trust.is_convinced_by(
            {each.signer for each in commit.precommits}, parts.context.me
        )

    def _has_own_work(self) -> bool:
        assert self.commit
        return self._parts.context.me in {
            *self.commit.block.reported,
            *self.chain.outcomes(self.commit.block),
        }

    def _append(self) -> bool:
        parts, chain, commit, following = self._parts, self.chain, self.commit, self._following
        assert commit and following
        if self._has_own_work():
            parts.took_part_in = chain.height.round
            parts.discovery.took_part(chain.height.round, chain.voters_after(commit.block))
        file = vouched_file(chain, commit, parts.model.digests, parts.files.blobs)
        parts.context.emit(Append(chain, commit, following, file))
        parts.event_log.announce(chain, commit.block, following, parts.model.weights_digest)
        parts.inbox.advance(following)
        self.is_appended, parts.objection = True, ""
        return True

    def _update(self) -> bool:
        assert self.commit
        if self.chain.height.round == 0:
            return True
        # A node that only follows keeps showing what it waits for.
        if self._parts.took_part_in == self.chain.height.round:
            self._parts.context.doing(f"updating on round {self.chain.height.round}")
        self._spot_checks.keep(self.commit.block)
        if (model := self._jobs.result(Apply(self.chain, self.commit))) is None:
            return False
        self._parts.model = model
        return self._spot_checks.run(self.commit.block)

    def _halt_on_false(self, error: str) -> Halt:
        halt = self._halt(f"is false: {error}")
        # Any other block is checked in full again after a restart.
        if self.chain.computes and self._takes_its_word():
            self._parts.context.emit(BarRestart(str(halt)))
        return halt

    def _halt(self, fault: str) -> Halt:
        assert self.commit
        voters = ", ".join(short(vote.signer) for vote in self.commit.precommits)
        return Halt(f"the block of round {self.chain.height.round}, agreed by {voters}, {fault}")
