"""What every part of a member shares: its settings, the time, and the effects of the step under way.

No part sets a timer or waits. On each step it looks at what it holds, does what it now can, and asks
`has_reached` about any deadline that it would act on. The earliest of those is when the member wakes next.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic

from dgrpo.node.protocol.effects import Cancel, Effect, Level, Log, Start
from dgrpo.node.protocol.jobs import Job, Result
from dgrpo.node.protocol.sync.trust import Trust
from dgrpo.node.swarm.identity import Key, PeerId
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.records import Verdict
from dgrpo.proto.v1 import swarm_pb2 as pb

Verdicts = Mapping[PeerId, Verdict]

STARTING, WAITING_TO_JOIN = "starting", "waiting to join"
SERVING = "the founder has stopped the swarm; serving its rounds to members that were away"


@dataclass(frozen=True)
class Setup:
    """What is fixed for one run of a node."""

    key: Key
    # Shows that this node holds an invite. Empty for a founder.
    credential: bytes = b""
    # Random for each run, so that peers can tell when two nodes use one key.
    instance: bytes = b""
    # Random too, and never sent. It decides which pieces this node spot-checks.
    secret: bytes = b""
    row_count: int = 1
    # The most that a file of this model's trainable weights can take.
    weights_bytes: int = 0
    # The same for a piece's sum, under a round's settings.
    sum_bytes: Callable[[Manifest], int] = lambda _: 0
    last_round: float = math.inf
    # Whether the operator keeps every round, so that the node replays where it could skip ahead.
    keeps_all: bool = False
    # What this run's invite says to trust, and the digest that the operator gave with `--trust`.
    invited: Trust | None = None
    trusted_digest: bytes = b""
    # A drill's hook: from the verdicts that were reached to those that are reported.
    reported: Callable[[PeerId, Verdicts], Verdicts] = lambda _, verdicts: verdicts


@dataclass(frozen=True)
class Activity:
    """What the member is doing, for its status."""

    # `{peers}` stands for the names of the peers.
    text: str
    since: float
    is_wait: bool = False
    peers: tuple[PeerId, ...] = ()


@dataclass
class Handle(Generic[Result]):
    """A job that has been started."""

    number: int
    # None until it is done.
    result: Result | None = None


class Context:
    def __init__(self, setup: Setup, now: float) -> None:
        self.setup = setup
        self.me = setup.key.peer_id
        self.credential = pb.Credential.FromString(setup.credential)
        self.now = now
        self.wake_at = math.inf
        self.activity = Activity(STARTING, now)
        self._topic: Hashable = None
        # The activity that this step has shown last, and its topic.
        self._shown: tuple[Hashable, Activity] = self._topic, self.activity
        self._effects: list[Effect] = []
        self._numbers = count()
        self._running: dict[int, Handle[Any]] = {}

    def begin_step(self, now: float) -> None:
        self.now, self.wake_at = now, math.inf

    def end_step(self) -> list[Effect]:
        self._topic, self.activity = self._shown
        effects, self._effects = self._effects, []
        return effects

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def log(self, level: Level, message: str, **fields: object) -> None:
        self.emit(Log(level, message, fields))

    def has_reached(self, deadline: float) -> bool:
        """Return whether that time has come. If not, the member will wake then."""
        if self.now < deadline:
            self.wake_by(deadline)
        return self.now >= deadline

    def wake_by(self, time: float) -> None:
        self.wake_at = min(self.wake_at, time)

    def start(self, job: Job[Result]) -> Handle[Result]:
        handle: Handle[Result] = Handle(next(self._numbers))
        self._running[handle.number] = handle
        self.emit(Start(handle.number, job))
        return handle

    def finish(self, number: int, result: object) -> None:
        if handle := self._running.pop(number, None):
            handle.result = result

    def cancel(self, handle: Handle[Any]) -> None:
        if self._running.pop(handle.number, None):
            self.emit(Cancel(handle.number))

    def doing(self, text: str) -> None:
        """Show the operator that the member is at work."""
        self._show(text, text, is_wait=False, peers=())

    def waiting(self, topic: Hashable, text: str, peers: Iterable[PeerId] = ()) -> None:
        """Show the operator a wait, which is timed from when its topic was first shown."""
        self._show(topic, text, is_wait=True, peers=tuple(peers))

    def _show(self, topic: Hashable, text: str, *, is_wait: bool, peers: tuple[PeerId, ...]) -> None:
        since = self.activity.since if topic == self._topic else self.now
        self._shown = topic, Activity(text, since, is_wait, peers)


class Jobs:
    """The jobs of one part of a member. Each is started the first time that its result is asked for."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._handles: dict[object, Handle[Any]] = {}

    def result(self, job: Job[Result], *key: Hashable) -> Result | None:
        """Return the job's result, or None while it runs. Jobs of one type are told apart by `key`."""
        name = (type(job), key)
        if name not in self._handles:
            self._handles[name] = self._context.start(job)
        return self._handles[name].result

    def cancel_one(self, job_type: type[Job[Any]], *key: Hashable) -> None:
        if handle := self._handles.pop((job_type, key), None):
            self._context.cancel(handle)

    def cancel(self) -> None:
        """Cancel those that are running. Asking for one again starts it again."""
        for handle in self._handles.values():
            self._context.cancel(handle)
        self._handles = {name: each for name, each in self._handles.items() if each.result is not None}


class Steps:
    """Steps that are taken in order. Each is tried again until it returns True, and then never again."""

    def __init__(self, *steps: Callable[[], bool]) -> None:
        self._left = deque(steps)

    def advance(self) -> bool:
        """Take as many steps as can be taken now, and return whether all are done."""
        while self._left and self._left[0]():
            self._left.popleft()
        return not self._left
