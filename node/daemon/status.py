"""What a node says about itself, in its home's status.json. The field names are those of the JSON."""

from typing import Literal

from pydantic import BaseModel, computed_field

from dgrpo.node.metrics.measures import Alarm, Evaluation, Stability
from dgrpo.node.metrics.measures import Phase as RoundPhase
from dgrpo.node.protocol.chain.amendments import Amendments
from dgrpo.node.swarm.identity import PeerId, short

# What a peer's `link` may be. Any other is the reason why it cannot be reached.
THIS_NODE, EVICTED, REMOVED, GONE, CONNECTED, CONNECTING, SILENT, UNKNOWN = LINKS = (
    "this node",
    "evicted",
    "removed",
    "gone",
    "connected",
    "connecting",
    "silent",
    "unknown",
)
# The `state` of a node that has ended: the first may be followed by its error.
STOPPED, KILLED, UNMEASURED = "stopped", "stopped without warning", "stopped before it had measured"

Phase = Literal["starting", "training", "catching up", "waiting", "stopping", "stopped"]
ConditionName = Literal[
    "starting", "training", "catching up", "waiting", "finishing", "stopping", "no quorum", "stuck", "silent",
    "finished", "paused", "left", "stopped", "evicted", "removed", "halted", "failed", "crashed",
]  # fmt: skip


class _Named(BaseModel):
    peer_id: PeerId

    @computed_field  # type: ignore[prop-decorator]
    @property
    def name(self) -> str:
        return short(self.peer_id)


class PeerStatus(_Named):
    me: bool
    # `connected`, or why not.
    link: str
    latency_ms: float | None
    # Over all the rounds applied here.
    completions: int
    rejected: int
    missing: int
    unscored: int
    reward: float | None
    length: float | None
    # The messages that this node has refused from the peer since it started, by reason.
    refused: dict[str, int]
    # The rounds in which it was caught cheating, while those count.
    strikes: list[int] = []
    addresses: list[str] = []
    # The gap between its logits and this node's, where the swarm has slack.
    drift: float | None = None
    # How long its calls have been held back for being over the rate limit.
    delayed_seconds: float = 0.0
    # False for a member that has yet to get a report into a block.
    votes: bool = True
    # Its slots in the open pass, and the slots an hour that the ledger records for it.
    share: int = 0
    speed: int | None = None
    # Of its tokens in the last round that had signal.
    stability: Stability | None = None
    # Its contributions that had a share, and its rejected completions by the check that objected.
    accepted_shares: int | None = None
    rejected_shares: int | None = None
    reasons: dict[str, int] = {}
    # For how long nothing has come from it, while its link is `silent`.
    silent_seconds: float | None = None
    # By round, the check behind each of its latest strikes. They stay here once they have lapsed.
    struck_for: dict[int, str] = {}

    @property
    def is_reached(self) -> bool:
        return self.me or self.link == CONNECTED

    @property
    def strike_rounds(self) -> list[int]:
        """The rounds of the strikes that count or, once it is evicted, that did."""
        return sorted({*self.strikes, *(self.struck_for if self.link == EVICTED else ())})


class Speed(BaseModel):
    """Means over the latest rounds with the present number of members."""

    rounds: int
    # By the clock, without measuring on held-out prompts.
    round_seconds: float
    # Estimates for this machine with no other member. None if it has none, or has had no work to time.
    alone_seconds: float | None
    speedup: float | None
    # What `round_seconds` is made of.
    phases: dict[RoundPhase, float] = {}


class Delay(_Named):
    """A member that has slowed the swarm."""

    # How long this node waited for it, and as a fraction of the rounds' time.
    seconds: float
    fraction: float
    # The rounds that went on without its share.
    late_rounds: int


class Work(BaseModel):
    """Who did the work of the latest rounds, and who held them up."""

    rounds: int
    # Each member's fraction of the accepted completions, and of the gradients where the update is shared.
    sampled: dict[PeerId, float]
    computed: dict[PeerId, float]
    slowed_by: list[Delay]


class AmendmentStatus(BaseModel):
    # From 1.
    number: int = 1
    # The first round that goes by it.
    round: int
    # Such as `set grpo.lr = 7.5e-05`.
    text: str


def amendment_statuses(amendments: Amendments) -> list[AmendmentStatus]:
    return [
        AmendmentStatus(number=each.amendment.number, round=each.round + 1, text=each.amendment.text)
        for each in amendments.agreed
    ]


class Status(_Named):
    version: Literal[1] = 1
    swarm_id: str
    running: bool
    # A routine wait within a moving swarm counts as training. `state` has the detail.
    phase: Phase = "starting"
    state: str
    # The last round applied, and the weights after it.
    round: int
    weights_digest: str
    members: int
    tolerated_liars: int
    # How many members compute each piece of the update. As many as there are members if it is not shared.
    replicas: int | None = None
    member: bool
    may_invite: bool
    addresses: list[str]
    # Of the last round's completions.
    reward: float | None
    # By reward function, before its weight.
    rewards: dict[str, float] = {}
    length: float | None
    # By round.
    held_out: dict[int, Evaluation]
    # All the messages refused since the node started, strangers' included, by reason.
    refused: dict[str, int]
    peers: list[PeerStatus]
    # The last round of each peer that was put out for cheating.
    evicted: dict[PeerId, int] = {}
    # How many members may be away, liars included, before the swarm waits.
    tolerated_absentees: int = 0
    # The oldest round in the ledger. 0 if it is whole.
    first_round: int = 0
    # The largest of the peers'.
    drift: float | None = None
    # The last round that was anchored, and the size of the anchors of the rounds in the ledger.
    anchor_round: int | None = None
    anchor_bytes: int = 0
    # Of gRPC, since the node started.
    bytes_sent: int = 0
    bytes_received: int = 0
    messages_received: int = 0
    # Of the last round that had signal.
    stability: Stability | None = None
    gradient_norm: float | None = None
    # The round in which the alarm was first raised, and the alarm if it still is.
    alarm_round: int | None = None
    alarm: Alarm | None = None
    # The last good round, if the members have agreed to halt.
    halted_at: int | None = None
    # While the phase is waiting: the peers that `state` names, and for how long.
    waiting_for: list[PeerId] = []
    waited_seconds: float | None = None
    # What the operator can do about a wait, and whether the node will not get on unless that is done.
    advice: str | None = None
    stuck: bool = False
    # The latest sync point that this node offers: what another's `--trust` takes, and its round.
    trust_digest: str | None = None
    trust_round: int | None = None
    # The round that the others are in, while this node catches up.
    swarm_round: int | None = None
    # The figures of the latest in `evicted`, since `peers` has only members.
    evicted_peers: list[PeerStatus] = []
    # The same for others that did some of `work` and are members no more. This node may be one.
    former_peers: list[PeerStatus] = []
    # None until a round has been timed.
    speed: Speed | None = None
    # What the founder has changed, oldest first. Only the latest few.
    amendments: list[AmendmentStatus] = []
    # The swarm's last round, once the founder has named one.
    stop_round: int | None = None
    # Once that is over: the members and former members that this node has not seen reach it.
    unfinished: list[PeerId] = []
    # The last round of each peer that the founder removed.
    removed: dict[PeerId, int] = {}
    # The round after which this node ends by its own `--rounds`.
    planned_rounds: int | None = None
    # What its operator has asked of it. A signal is a pause.
    asked_to: Literal["pause", "leave"] | None = None
    # None until a round has been applied.
    work: Work | None = None
    # Whoever reads the status fills in the rest: the dashboard's URL, and the status's own age while it runs.
    dashboard: str | None = None
    age_seconds: float = 0.0
    # Finer than `phase`: it tells a finish from a crash, and a lost quorum from a short wait.
    condition: ConditionName | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def last_round(self) -> int | None:
        """The round after which this node ends, if there is one."""
        return min(
            (each for each in (self.planned_rounds, self.stop_round) if each is not None), default=None
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds_left(self) -> float | None:
        """An estimate at the recent speed, while the node is training."""
        if self.last_round is None or not self.speed or self.phase != "training":
            return None
        return max(0, self.last_round - self.round) * self.speed.round_seconds
