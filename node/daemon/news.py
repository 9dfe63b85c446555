"""Tells the operator what a block changed: strikes, refills and the roster."""

import logging

from dgrpo.node.swarm.blocks import Block
from dgrpo.node.swarm.chain import Chain
from dgrpo.node.swarm.identity import PeerId, short
from dgrpo.node.swarm.roster import Roster

log = logging.getLogger(__name__)


def announce(chain: Chain, block: Block, following: Chain, me: PeerId) -> None:
    def name(peer: PeerId) -> str:
        return "this node" if peer == me else short(peer)

    round_number, roster = chain.height.round, following.roster
    for peer, strike in sorted(chain.findings(block).strikes.items()):
        count = f"{len(roster.strikes[peer])} of {chain.genesis.manifest.max_strikes}"
        log.warning("%s has strike %s in round %d (%s)", name(peer), count, round_number, strike.cause)
    if source := chain.findings(block).anchor:
        log.info("round %d is anchored on the weights of %s", round_number, name(source))
    if following.refill:
        if following.refill.restarts > chain.progress.restarts:
            log.warning(
                "every member has failed round %d; starting over with doubled deadlines", round_number
            )
        heirs = ", ".join(map(name, sorted(following.awaited)))
        slots = sum(map(bool, following.refill.owners))
        log.info("round %d lacks %d completions; %s will refill them", round_number, slots, heirs)
    leavers = {leave.signer for leave in block.leaves}
    for peer in sorted(set(chain.members) ^ set(following.members)):
        if peer in roster.evicted:
            log.warning("%s was evicted for cheating in round %d", name(peer), round_number)
        else:
            gone = "left" if peer in leavers else "was dropped for missing rounds"
            log.info(
                "%s %s in round %d", name(peer), "joined" if peer in roster.members else gone, round_number
            )


def eviction_notice(roster: Roster, me: PeerId) -> str:
    rounds = ", ".join(map(str, roster.strikes.get(me, ())))
    return (
        f"this node was evicted in round {roster.evicted[me]}, for cheating in rounds {rounds}; "
        "`dgrpo-node replay` checks the evidence, and `calibrate` shows whether this machine needs more slack"
    )
