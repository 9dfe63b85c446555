"""Puts a node together, runs it and takes it apart."""

import asyncio
import logging
import math
import secrets
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from heapq import nlargest
from typing import Any, Protocol

from dgrpo.node.daemon.amending import ask_for_amendments
from dgrpo.node.daemon.driver import Driver
from dgrpo.node.daemon.freezing import end_if_frozen
from dgrpo.node.daemon.links import Links
from dgrpo.node.daemon.monitor import WRITE_EVERY, Monitor
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.daemon.replica import Replica
from dgrpo.node.daemon.standing import Standing
from dgrpo.node.daemon.startup import Resources, enter_swarm
from dgrpo.node.daemon.status import STOPPED
from dgrpo.node.daemon.transfer import Downloads
from dgrpo.node.daemon.waiting import Tasks, alongside
from dgrpo.node.errors import Finished
from dgrpo.node.metrics.measures import RoundSummary
from dgrpo.node.net.directory import Directory
from dgrpo.node.net.rpc import serving
from dgrpo.node.policy.exact.sum_file import largest_sum
from dgrpo.node.protocol.context import Setup
from dgrpo.node.protocol.events import AddressBook, Stop
from dgrpo.node.protocol.member import Member
from dgrpo.node.protocol.membership.roster import FOR_GOOD
from dgrpo.node.protocol.messages.limits import reply_bytes, request_bytes
from dgrpo.node.store.home import Home
from dgrpo.node.store.weights_file import largest_file

log = logging.getLogger(__name__)

REMEMBER_EVERY = 2.0
# The latest to have left stay in the address book, since they may be back.
FORMER_MEMBERS = 16


class Audience(Protocol):
    def ready(self, *, founded: bool) -> None:
        """Hear that the node answers its peers, and that its status file is there."""

    def round_applied(self, summary: RoundSummary) -> None: ...


async def run_node(plan: Plan, audience: Audience) -> None:
    """Run a node until it ends or is stopped."""
    main = asyncio.current_task()
    assert main
    # Until the node takes part in anything, there is nothing to leave politely.
    _on_signal(main.cancel)
    async with AsyncExitStack() as stack:
        node = await enter_swarm(plan, stack)
        async with alongside(node.network.host.watch(), node.network.relays.run()):
            await _take_part(plan, node, audience)


async def _take_part(plan: Plan, node: Resources, audience: Audience) -> None:
    home, genesis, network = plan.home, node.genesis, node.network
    standing = Standing(node.key.peer_id)
    replica = Replica(plan, node, standing, audience.round_applied)
    downloads = Downloads(replica.files, node.credential)
    model = await replica.restore()
    now = asyncio.get_running_loop().time()
    member = Member(_setup(plan, node), genesis, node.ledger, replica.files, model, now)
    monitor, stopped = Monitor(plan, member, standing, downloads, node), STOPPED

    is_stopping, is_hung, node.worker.watch = asyncio.Event(), asyncio.Event(), node.trainer.hang

    def stop() -> None:
        is_stopping.set()
        driver.step(Stop())

    async def end_if_hung() -> None:
        """End a node that is asked to stop while a job hangs. Its ledger has all that it needs to resume."""
        nonlocal stopped
        await is_stopping.wait()
        while not (hang := node.worker.hang()):  # noqa: ASYNC110
            await asyncio.sleep(WRITE_EVERY)
        stopped += f": {hang.rpartition('; ')[0]}"
        log.warning("%s", stopped)
        # Not as a failure, after which a service manager would start it again.
        driver.end()
        is_hung.set()

    def on_open() -> None:
        tasks.start(network.directory.keep_published())
        monitor.write()
        audience.ready(founded=genesis.founder == node.key.peer_id and member.inbox.chain.height.round == 0)

    try:
        async with alongside() as tasks:
            links = Links(network, reply_bytes(genesis.manifest), tasks)
            driver = Driver(
                member, node.ledger, replica, links, downloads, tasks, on_open, monitor.after_step
            )
            async with (
                _measuring_afterwards(replica, tasks, is_hung),
                serving(network.tunnel, driver, request_bytes(genesis.manifest)),
            ):
                tasks.start(monitor.run())
                tasks.start(_keep_addresses(home, network.directory, member, driver))
                tasks.start(_heed_requests(home, driver))
                if genesis.founder == node.key.peer_id:
                    tasks.start(ask_for_amendments(home, node, member.inbox, driver))
                tasks.start(end_if_hung())
                tasks.start(end_if_frozen())
                _on_signal(stop)
                driver.step(AddressBook(frozenset(network.directory.known)))
                await driver.run()
    except BaseException as error:
        stopped += f": {error}" if str(error) else ""
        raise
    finally:
        # On a full disk, the first error is the one to report.
        with suppress(OSError):
            home.remember(addresses=network.directory.known)
            monitor.write(stopped)


@asynccontextmanager
async def _measuring_afterwards(
    replica: Replica, tasks: Tasks, is_hung: asyncio.Event
) -> AsyncIterator[None]:
    """Measure the last round once the node has left in good order, when no peer waits for it any more."""

    async def unless_hung(job: Coroutine[Any, Any, None]) -> None:
        await asyncio.wait([tasks.start(job), tasks.start(hung())], return_when=asyncio.FIRST_COMPLETED)

    async def hung() -> None:
        await is_hung.wait()

    try:
        yield
    except Finished:
        await unless_hung(replica.measure_last_round(was_put_out=True))
        raise
    await unless_hung(replica.measure_last_round())


def _setup(plan: Plan, node: Resources) -> Setup:
    return Setup(
        node.key,
        node.credential,
        instance=secrets.token_bytes(16),
        secret=secrets.token_bytes(16),
        row_count=len(node.trainer.dataset.training),
        weights_bytes=largest_file(node.trainer.learner.weights()),
        sum_bytes=lambda manifest: largest_sum(manifest, node.trainer.learner.weights()),
        last_round=math.inf if plan.rounds is None else plan.rounds,
        keeps_all=not plan.retention.rounds,
        invited=plan.invite.trust if plan.invite else None,
        trusted_digest=plan.trusted_digest,
        reported=node.hooks.reported,
    )


async def _keep_addresses(home: Home, directory: Directory, member: Member, driver: Driver) -> None:
    """Keep an address book in the home, since DHT records expire and every peer may restart."""
    saved = None
    while True:
        roster = member.inbox.chain.roster
        # Not while the roster is silent, since any address may be the way back into the swarm.
        may_forget = member.parts.peers.has_quorum and member.context.me in roster.members
        if may_forget and len(directory.known) > len(roster.members) + FORMER_MEMBERS:
            recent = nlargest(FORMER_MEMBERS, roster.departed, key=roster.departed.__getitem__)
            directory.keep_only({*roster.members, *recent})
        if directory.known != saved:
            saved = dict(directory.known)
            home.remember(addresses=saved)
            driver.step(AddressBook(frozenset(saved)))
        await asyncio.sleep(REMEMBER_EVERY)


async def _heed_requests(home: Home, driver: Driver) -> None:
    """Stop when `pause` or `leave` asks. They write a file, which also works from outside a container."""
    while not home.leave_file.exists():  # noqa: ASYNC110
        await asyncio.sleep(WRITE_EVERY)
    driver.step(Stop(for_good=home.leave_file.read_bytes() == FOR_GOOD))
    # So that a signal now kills it. If it is stopping already, this one would.
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        signal.raise_signal(signal.SIGTERM)


def _on_signal(stop: Callable[[], object]) -> None:
    """Call `stop` on the first SIGINT or SIGTERM. A second kills the node, which its ledger survives."""
    loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def handle() -> None:
        log.info("stopping; signal again to stop at once")
        for number in signals:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        stop()

    for number in signals:
        loop.add_signal_handler(number, handle)
