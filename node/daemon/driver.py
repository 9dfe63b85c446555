"""Gives a member its events and the real time, and carries out its effects."""

import asyncio
import logging
import math
from collections.abc import Callable
from typing import Any, assert_never

from google.protobuf.message import Message

from dgrpo.node.daemon.links import Links
from dgrpo.node.daemon.replica import Replica
from dgrpo.node.daemon.transfer import Downloads
from dgrpo.node.daemon.waiting import Tasks
from dgrpo.node.protocol import effects, jobs
from dgrpo.node.protocol.events import Called, Done, Event, Refusal, Request, Tick
from dgrpo.node.protocol.member import Member
from dgrpo.node.protocol.messages.wire import Reason, Refused
from dgrpo.node.store.ledger import Ledger
from dgrpo.node.swarm.identity import PeerId

log = logging.getLogger(__name__)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING}


class Driver:
    """It is also the service that answers the peers' calls."""

    def __init__(
        self,
        member: Member,
        ledger: Ledger,
        replica: Replica,
        links: Links,
        downloads: Downloads,
        tasks: Tasks,
        on_open: Callable[[], None],
        on_step: Callable[[Event], None],
    ) -> None:
        self._member = member
        self._ledger = ledger
        self._replica = replica
        self._links = links
        self._downloads = downloads
        self._tasks = tasks
        self._on_open = on_open
        self._on_step = on_step
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._running: dict[int, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._answer: Message | Refused | None = None

    async def run(self) -> None:
        """Wait for the member to exit. Raise its error, or that of an effect which failed."""
        await self._ended

    def end(self) -> None:
        """Make `run` return, whatever the member is doing."""
        if not self._ended.done():
            self._ended.set_result(None)

    def step(self, event: Event) -> None:
        """Give the member an event, and carry out the effects."""
        if self._ended.done():
            return
        try:
            for effect in self._member.step(event, self._loop.time()):
                self._carry_out(effect)
        except Exception as error:
            self._ended.set_exception(error)
        self._on_step(event)
        if self._timer:
            self._timer.cancel()
        if self._member.wake_at < math.inf:
            self._timer = self._loop.call_at(self._member.wake_at, self.step, Tick())

    def answer(self, caller: PeerId, request: Request) -> Message | None:
        """Return the reply to a peer's call, or None if the member has ended. Raises Refused."""
        self._answer = None
        self.step(Called(caller, request))
        if isinstance(self._answer, Refused):
            raise self._answer
        return self._answer

    def knows(self, peer: PeerId) -> bool:
        return self._member.knows(peer)

    def count_refusal(self, caller: PeerId, reason: Reason) -> None:
        self.step(Refusal(caller, reason))

    def _carry_out(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Store(messages):
                self._ledger.keep_pending(messages)
            case effects.Append(chain, commit, _, file):
                self._ledger.append(chain, commit, file)
            case effects.SkipTo(offer, file):
                self._ledger.start_from(offer, file)
            case effects.StoreTrust(trust):
                self._ledger.keep_trust(trust)
            case effects.BarRestart(reason):
                self._replica.bar_restart(reason)
            case effects.Prune():
                self._replica.prune(effect)
            case effects.Connect(peers):
                self._links.keep(peers)
            case effects.Send(message, peers):
                self._links.push(message, peers)
            case effects.Answer(reply):
                self._answer = reply
            case effects.Start(number, job):
                self._running[number] = self._tasks.start(self._finish(number, job))
            case effects.Cancel(number):
                self._running.pop(number).cancel()
            case effects.Log(level, message, fields):
                log.log(_LEVELS[level], "%s", message, extra={"fields": fields} if fields else None)
            case effects.Exit(error):
                if error:
                    raise error
                self._ended.set_result(None)
            case _:
                assert_never(effect)

    async def _finish(self, number: int, job: jobs.Job[Any]) -> None:
        result = await self._do(job)
        self._running.pop(number, None)
        self.step(Done(number, result))

    async def _do(self, job: jobs.Job[Any]) -> object:
        match job:
            case jobs.Pull(peer, pull):
                return await self._links.call(peer, lambda client: client.pull(pull))
            case jobs.AskForOffer(peer, ask):
                return await self._links.call(peer, lambda client: client.offer(ask))
            case jobs.Download():
                return await self._downloads.fetch(job, self._links.clients(job.peers), self.count_refusal)
            case jobs.FetchSum():
                return await self._downloads.fetch_sum(
                    job, self._links.clients(job.peers), self.count_refusal
                )
            case jobs.Compute(function):
                return await asyncio.to_thread(function)
            case jobs.Open():
                self._on_open()
        return await self._replica.do(job)
