"""What a node says about itself, in its home's status.json. The field names are those of the JSON."""

from typing import Literal

from pydantic import BaseModel

from dgrpo.node.round.measures import Evaluation
from dgrpo.node.swarm.identity import PeerId

WAITING_TO_JOIN = "waiting to join"


class PeerStatus(BaseModel):
    peer_id: PeerId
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


class Status(BaseModel):
    version: Literal[1] = 1
    peer_id: PeerId
    swarm_id: str
    running: bool
    state: str
    # The last round applied, and the weights after it.
    round: int
    weights_digest: str
    members: int
    tolerated_liars: int
    member: bool
    may_invite: bool
    addresses: list[str]
    # Of the last round's completions.
    reward: float | None
    length: float | None
    # By round.
    held_out: dict[int, Evaluation]
    # All the messages refused since the node started, strangers' included, by reason.
    refused: dict[str, int]
    peers: list[PeerStatus]
    # The last round of each peer that was put out for cheating.
    evicted: dict[PeerId, int] = {}
