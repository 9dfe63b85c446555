"""Puts a node together, runs it and takes it apart."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Protocol

from dgrpo.node.daemon.gossip import Gossip
from dgrpo.node.daemon.inbox import Inbox
from dgrpo.node.daemon.loop import RoundLoop
from dgrpo.node.daemon.monitor import Monitor
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.replica import Replica
from dgrpo.node.daemon.service import SwarmService
from dgrpo.node.daemon.startup import Member, enter_swarm
from dgrpo.node.daemon.voice import Voice
from dgrpo.node.daemon.waiting import alongside
from dgrpo.node.net.rpc import serving
from dgrpo.node.round.measures import RoundSummary
from dgrpo.node.swarm.limits import request_bytes
from dgrpo.node.swarm.messages import verified

log = logging.getLogger(__name__)

REMEMBER_EVERY = 2.0


class Audience(Protocol):
    def ready(self, *, founded: bool) -> None:
        """The node answers its peers, and its status file is there."""

    def round_applied(self, summary: RoundSummary) -> None: ...


async def run_node(plan: Plan, audience: Audience) -> None:
    main = asyncio.current_task()
    assert main
    # Until the node takes part in anything, there is nothing to leave politely.
    _on_signal(main.cancel)
    async with AsyncExitStack() as stack:
        await _train(plan, await enter_swarm(plan, stack), audience)


async def _train(plan: Plan, member: Member, audience: Audience) -> None:
    genesis, ledger, network = member.genesis, member.ledger, member.network
    chain = ledger.chain(genesis)
    inbox = Inbox(chain, member.key.peer_id, [verified(wire, genesis.swarm) for wire in ledger.pending()])
    gossip = Gossip(network, inbox, member.credential)
    monitor = Monitor(plan.home, inbox, gossip, await network.host.addresses())
    replica = Replica(
        member.trainer, member.attack, member.worker, plan.home, ledger, monitor, audience.round_applied
    )
    loop = RoundLoop(
        inbox,
        gossip,
        Voice(member.key, inbox, gossip, ledger),
        replica,
        ledger,
        monitor,
        member.credential,
        member.attack,
        last_round=float("inf") if plan.rounds is None else plan.rounds,
    )
    await replica.restore(genesis.swarm, chain.height.round - 1)
    background = [network.host.watch(), network.directory.keep_published(), _keep_addresses(plan, member)]
    try:
        async with (
            serving(
                network.tunnel,
                SwarmService(inbox, ledger, gossip.saw_height),
                request_bytes(genesis.manifest),
            ),
            alongside(*background, gossip.run(), monitor.run()),
        ):
            monitor.write(running=True)
            audience.ready(founded=genesis.founder == inbox.me and chain.height.round == 0)
            if plan.evaluate and replica.round == 0:
                await replica.evaluate()
            if replica.round < chain.height.round - 1 or chain.refill:
                for before, commit, _ in ledger.history(genesis):
                    if before.height.round > replica.round:
                        await replica.apply(before, commit, replica.checker(before))
            _on_signal(loop.stop)
            await loop.run()
            await replica.save(genesis.swarm)
            if plan.evaluate and replica.round == plan.rounds:
                await replica.evaluate()
            await loop.linger()
        monitor.doing("stopped")
    except BaseException as error:
        monitor.doing(f"stopped: {error}" if str(error) else "stopped")
        raise
    finally:
        plan.home.remember(addresses=network.directory.known)
        monitor.write(running=False)


async def _keep_addresses(plan: Plan, member: Member) -> None:
    """DHT records expire and every peer may restart, so a node keeps its own address book."""
    saved = None
    while True:
        if member.network.directory.known != saved:
            saved = dict(member.network.directory.known)
            plan.home.remember(addresses=saved)
        await asyncio.sleep(REMEMBER_EVERY)


def _on_signal(stop: Callable[[], object]) -> None:
    """The first SIGINT or SIGTERM calls `stop`. A second kills the node, which its ledger survives."""
    loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def handle() -> None:
        log.info("stopping; signal again to stop at once")
        for number in signals:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        stop()

    for number in signals:
        loop.add_signal_handler(number, handle)
