"""Computes, now and then, a piece that this member was not dealt. Its peers cannot tell which.

Each member picks its piece from any of `spot_check_every` rounds, and all compute theirs after the last
of them. So the swarm waits once, and not once for each member.
"""

from dgrpo.node.errors import Halt
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.pieces import Piece
from dgrpo.node.protocol.consensus.blocks import Block
from dgrpo.node.protocol.context import Jobs
from dgrpo.node.protocol.jobs import KeepForSpotCheck, SpotCheck
from dgrpo.node.protocol.parts import Parts
from dgrpo.node.swarm.deal import derived_seed
from dgrpo.node.swarm.identity import PeerId

# A member checks no piece that is more than this many times what it was dealt.
LARGEST_LOADS = 2


def chosen_piece(chain: Chain, block: Block, me: PeerId, secret: bytes) -> Piece | None:
    """Return the piece that a member is to spot-check, if it is in the step that this block ends."""
    manifest, pieces = chain.manifest, chain.settlement(block).step
    # Its own load shows what it can do in a round's time, and a slow member has none.
    most = LARGEST_LOADS * sum(len(each.units) for each in pieces if me in each.results)
    others = [each for each in pieces if me not in each.results and len(each.units) <= most]
    if not (chain.sharing and others):
        return None
    window, place = divmod(chain.height.round - 1, manifest.spot_check_every)
    rest, chosen = divmod(
        derived_seed(secret.hex(), window), manifest.spot_check_every * manifest.grpo.updates
    )
    return (
        others[rest % len(others)] if chosen == place * manifest.grpo.updates + chain.sharing.step else None
    )


def is_due(chain: Chain, block: Block, last_round: float) -> bool:
    """Return whether the spot checks are computed after this block."""
    at = chain.height.round
    is_last = at % chain.manifest.spot_check_every == 0 or at in (last_round, chain.amendments.last_round)
    # After an amendment, the piece could not be computed with the settings that it had.
    return (is_last or bool(block.amendment)) and not chain.halts(block) and chain.result(block).ends_round


class SpotChecks:
    def __init__(self, parts: Parts, chain: Chain, jobs: Jobs) -> None:
        self._parts = parts
        self._context = parts.context
        self._chain = chain
        self._jobs = jobs

    def keep(self, block: Block) -> None:
        """Keep the chosen piece's inputs. Call it before the block is applied."""
        if piece := chosen_piece(self._chain, block, self._context.me, self._context.setup.secret):
            self._jobs.result(KeepForSpotCheck(piece))
            self._parts.has_piece_to_spot_check = True

    def run(self, block: Block) -> bool:
        """Return whether any check that is due has passed. Raises Halt if it fails."""
        if not (
            self._parts.has_piece_to_spot_check and is_due(self._chain, block, self._context.setup.last_round)
        ):
            return True
        self._context.doing("spot-checking a piece")
        if (checked := self._jobs.result(SpotCheck())) and checked.error:
            raise Halt(checked.error)
        self._parts.has_piece_to_spot_check = checked is None
        return checked is not None
