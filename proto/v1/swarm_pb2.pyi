from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KIND_UNSPECIFIED: _ClassVar[Kind]
    KIND_CONTRIBUTION: _ClassVar[Kind]
    KIND_REPORT: _ClassVar[Kind]
    KIND_PROPOSAL: _ClassVar[Kind]
    KIND_PREVOTE: _ClassVar[Kind]
    KIND_PRECOMMIT: _ClassVar[Kind]
    KIND_JOIN: _ClassVar[Kind]
    KIND_LEAVE: _ClassVar[Kind]
    KIND_ADDRESSES: _ClassVar[Kind]
    KIND_RESULTS: _ClassVar[Kind]
    KIND_AMENDMENT: _ClassVar[Kind]
KIND_UNSPECIFIED: Kind
KIND_CONTRIBUTION: Kind
KIND_REPORT: Kind
KIND_PROPOSAL: Kind
KIND_PREVOTE: Kind
KIND_PRECOMMIT: Kind
KIND_JOIN: Kind
KIND_LEAVE: Kind
KIND_ADDRESSES: Kind
KIND_RESULTS: Kind
KIND_AMENDMENT: Kind

class HelloRequest(_message.Message):
    __slots__ = ("swarm", "credential", "rules")
    SWARM_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    swarm: bytes
    credential: Credential
    rules: int
    def __init__(self, swarm: _Optional[bytes] = ..., credential: _Optional[_Union[Credential, _Mapping]] = ..., rules: _Optional[int] = ...) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("genesis", "rules", "amended")
    GENESIS_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    AMENDED_FIELD_NUMBER: _ClassVar[int]
    genesis: bytes
    rules: int
    amended: bytes
    def __init__(self, genesis: _Optional[bytes] = ..., rules: _Optional[int] = ..., amended: _Optional[bytes] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("messages",)
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[Signed]
    def __init__(self, messages: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ...) -> None: ...

class PushReply(_message.Message):
    __slots__ = ("refusals",)
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    refusals: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, refusals: _Optional[_Iterable[str]] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("round", "pass_number", "have", "credential", "instance", "rules", "wants_commits")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PASS_NUMBER_FIELD_NUMBER: _ClassVar[int]
    HAVE_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    WANTS_COMMITS_FIELD_NUMBER: _ClassVar[int]
    round: int
    pass_number: int
    have: _containers.RepeatedScalarFieldContainer[bytes]
    credential: Credential
    instance: bytes
    rules: int
    wants_commits: bool
    def __init__(self, round: _Optional[int] = ..., pass_number: _Optional[int] = ..., have: _Optional[_Iterable[bytes]] = ..., credential: _Optional[_Union[Credential, _Mapping]] = ..., instance: _Optional[bytes] = ..., rules: _Optional[int] = ..., wants_commits: bool = ...) -> None: ...

class PullReply(_message.Message):
    __slots__ = ("round", "pass_number", "messages", "commits", "first_round", "offer_round", "key_in_use", "rules")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PASS_NUMBER_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROUND_FIELD_NUMBER: _ClassVar[int]
    OFFER_ROUND_FIELD_NUMBER: _ClassVar[int]
    KEY_IN_USE_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    round: int
    pass_number: int
    messages: _containers.RepeatedCompositeFieldContainer[Signed]
    commits: _containers.RepeatedCompositeFieldContainer[Commit]
    first_round: int
    offer_round: int
    key_in_use: bool
    rules: int
    def __init__(self, round: _Optional[int] = ..., pass_number: _Optional[int] = ..., messages: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ..., commits: _Optional[_Iterable[_Union[Commit, _Mapping]]] = ..., first_round: _Optional[int] = ..., offer_round: _Optional[int] = ..., key_in_use: bool = ..., rules: _Optional[int] = ...) -> None: ...

class OfferRequest(_message.Message):
    __slots__ = ("round", "credential", "wanted")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    round: int
    credential: Credential
    wanted: bytes
    def __init__(self, round: _Optional[int] = ..., credential: _Optional[_Union[Credential, _Mapping]] = ..., wanted: _Optional[bytes] = ...) -> None: ...

class OfferReply(_message.Message):
    __slots__ = ("start", "snapshot", "digests")
    START_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    start: ProvenCommit
    snapshot: Blob
    digests: bytes
    def __init__(self, start: _Optional[_Union[ProvenCommit, _Mapping]] = ..., snapshot: _Optional[_Union[Blob, _Mapping]] = ..., digests: _Optional[bytes] = ...) -> None: ...

class ProvenCommit(_message.Message):
    __slots__ = ("state", "commit")
    STATE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    state: bytes
    commit: Commit
    def __init__(self, state: _Optional[bytes] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ...) -> None: ...

class Blob(_message.Message):
    __slots__ = ("size", "chunks")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    size: int
    chunks: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, size: _Optional[int] = ..., chunks: _Optional[_Iterable[bytes]] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("chunk", "offset", "credential")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    offset: int
    credential: Credential
    def __init__(self, chunk: _Optional[bytes] = ..., offset: _Optional[int] = ..., credential: _Optional[_Union[Credential, _Mapping]] = ...) -> None: ...

class FetchReply(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Signed(_message.Message):
    __slots__ = ("swarm", "round", "pass_number", "kind", "view", "signer", "digest", "signature", "body")
    SWARM_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PASS_NUMBER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    SIGNER_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    swarm: bytes
    round: int
    pass_number: int
    kind: Kind
    view: int
    signer: bytes
    digest: bytes
    signature: bytes
    body: bytes
    def __init__(self, swarm: _Optional[bytes] = ..., round: _Optional[int] = ..., pass_number: _Optional[int] = ..., kind: _Optional[_Union[Kind, str]] = ..., view: _Optional[int] = ..., signer: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., body: _Optional[bytes] = ...) -> None: ...

class Genesis(_message.Message):
    __slots__ = ("version", "manifest_json", "founder", "digests", "origin", "arithmetic_version", "trial", "revisions")
    class DigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class RevisionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_JSON_FIELD_NUMBER: _ClassVar[int]
    FOUNDER_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_VERSION_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    version: int
    manifest_json: str
    founder: bytes
    digests: _containers.ScalarMap[str, str]
    origin: Origin
    arithmetic_version: int
    trial: Trial
    revisions: _containers.ScalarMap[str, str]
    def __init__(self, version: _Optional[int] = ..., manifest_json: _Optional[str] = ..., founder: _Optional[bytes] = ..., digests: _Optional[_Mapping[str, str]] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ..., arithmetic_version: _Optional[int] = ..., trial: _Optional[_Union[Trial, _Mapping]] = ..., revisions: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("digest", "threads")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    threads: int
    def __init__(self, digest: _Optional[bytes] = ..., threads: _Optional[int] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("swarm", "round", "weights")
    SWARM_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    swarm: bytes
    round: int
    weights: Blob
    def __init__(self, swarm: _Optional[bytes] = ..., round: _Optional[int] = ..., weights: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...

class Completion(_message.Message):
    __slots__ = ("row", "text", "tokens", "logprobs")
    ROW_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    row: int
    text: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, row: _Optional[int] = ..., text: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Contribution(_message.Message):
    __slots__ = ("completions", "probe", "anchor", "speed")
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    ANCHOR_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    completions: _containers.RepeatedCompositeFieldContainer[Completion]
    probe: _containers.RepeatedScalarFieldContainer[float]
    anchor: Blob
    speed: int
    def __init__(self, completions: _Optional[_Iterable[_Union[Completion, _Mapping]]] = ..., probe: _Optional[_Iterable[float]] = ..., anchor: _Optional[_Union[Blob, _Mapping]] = ..., speed: _Optional[int] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("reward", "objections", "parts")
    REWARD_FIELD_NUMBER: _ClassVar[int]
    OBJECTIONS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    reward: float
    objections: _containers.RepeatedScalarFieldContainer[str]
    parts: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, reward: _Optional[float] = ..., objections: _Optional[_Iterable[str]] = ..., parts: _Optional[_Iterable[float]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("sender", "digest", "refusal", "scores")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    sender: bytes
    digest: bytes
    refusal: str
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    def __init__(self, sender: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., refusal: _Optional[str] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ...) -> None: ...

class FalseSlot(_message.Message):
    __slots__ = ("slot", "check")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    slot: int
    check: str
    def __init__(self, slot: _Optional[int] = ..., check: _Optional[str] = ...) -> None: ...

class PieceResult(_message.Message):
    __slots__ = ("inputs", "false_slots", "scores", "sum")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    FALSE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    inputs: bytes
    false_slots: _containers.RepeatedCompositeFieldContainer[FalseSlot]
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    sum: Blob
    def __init__(self, inputs: _Optional[bytes] = ..., false_slots: _Optional[_Iterable[_Union[FalseSlot, _Mapping]]] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ..., sum: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ("pieces",)
    PIECES_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[PieceResult]
    def __init__(self, pieces: _Optional[_Iterable[_Union[PieceResult, _Mapping]]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("verdicts", "weights_digest", "optimiser_digest", "state_digest", "drift", "anchor", "speeds", "halt")
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OPTIMISER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    STATE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    DRIFT_FIELD_NUMBER: _ClassVar[int]
    ANCHOR_FIELD_NUMBER: _ClassVar[int]
    SPEEDS_FIELD_NUMBER: _ClassVar[int]
    HALT_FIELD_NUMBER: _ClassVar[int]
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    weights_digest: bytes
    optimiser_digest: bytes
    state_digest: bytes
    drift: float
    anchor: bytes
    speeds: _containers.RepeatedScalarFieldContainer[int]
    halt: bool
    def __init__(self, verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ..., weights_digest: _Optional[bytes] = ..., optimiser_digest: _Optional[bytes] = ..., state_digest: _Optional[bytes] = ..., drift: _Optional[float] = ..., anchor: _Optional[bytes] = ..., speeds: _Optional[_Iterable[int]] = ..., halt: bool = ...) -> None: ...

class Fault(_message.Message):
    __slots__ = ("first", "second")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    SECOND_FIELD_NUMBER: _ClassVar[int]
    first: Signed
    second: Signed
    def __init__(self, first: _Optional[_Union[Signed, _Mapping]] = ..., second: _Optional[_Union[Signed, _Mapping]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("parent", "reports", "faults", "joins", "leaves", "rules", "results", "amendment")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    JOINS_FIELD_NUMBER: _ClassVar[int]
    LEAVES_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    AMENDMENT_FIELD_NUMBER: _ClassVar[int]
    parent: bytes
    reports: _containers.RepeatedCompositeFieldContainer[Signed]
    faults: _containers.RepeatedCompositeFieldContainer[Fault]
    joins: _containers.RepeatedCompositeFieldContainer[Signed]
    leaves: _containers.RepeatedCompositeFieldContainer[Signed]
    rules: int
    results: _containers.RepeatedCompositeFieldContainer[Signed]
    amendment: Signed
    def __init__(self, parent: _Optional[bytes] = ..., reports: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ..., faults: _Optional[_Iterable[_Union[Fault, _Mapping]]] = ..., joins: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ..., leaves: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ..., rules: _Optional[int] = ..., results: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ..., amendment: _Optional[_Union[Signed, _Mapping]] = ...) -> None: ...

class Proposal(_message.Message):
    __slots__ = ("block", "valid_view")
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    VALID_VIEW_FIELD_NUMBER: _ClassVar[int]
    block: bytes
    valid_view: int
    def __init__(self, block: _Optional[bytes] = ..., valid_view: _Optional[int] = ...) -> None: ...

class Vote(_message.Message):
    __slots__ = ("block_digest",)
    BLOCK_DIGEST_FIELD_NUMBER: _ClassVar[int]
    block_digest: bytes
    def __init__(self, block_digest: _Optional[bytes] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("block", "precommits", "contributions")
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    PRECOMMITS_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    block: bytes
    precommits: _containers.RepeatedCompositeFieldContainer[Signed]
    contributions: _containers.RepeatedCompositeFieldContainer[Signed]
    def __init__(self, block: _Optional[bytes] = ..., precommits: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ..., contributions: _Optional[_Iterable[_Union[Signed, _Mapping]]] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("inviter", "key", "uses", "signature")
    INVITER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    inviter: bytes
    key: bytes
    uses: int
    signature: bytes
    def __init__(self, inviter: _Optional[bytes] = ..., key: _Optional[bytes] = ..., uses: _Optional[int] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Credential(_message.Message):
    __slots__ = ("ticket", "proof")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    proof: bytes
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("credential", "last_round")
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    LAST_ROUND_FIELD_NUMBER: _ClassVar[int]
    credential: Credential
    last_round: int
    def __init__(self, credential: _Optional[_Union[Credential, _Mapping]] = ..., last_round: _Optional[int] = ...) -> None: ...

class Invite(_message.Message):
    __slots__ = ("swarm", "addresses", "ticket", "secret", "round", "roster", "sync_digest", "sync_round")
    SWARM_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    SYNC_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SYNC_ROUND_FIELD_NUMBER: _ClassVar[int]
    swarm: bytes
    addresses: _containers.RepeatedScalarFieldContainer[str]
    ticket: Ticket
    secret: bytes
    round: int
    roster: _containers.RepeatedScalarFieldContainer[bytes]
    sync_digest: bytes
    sync_round: int
    def __init__(self, swarm: _Optional[bytes] = ..., addresses: _Optional[_Iterable[str]] = ..., ticket: _Optional[_Union[Ticket, _Mapping]] = ..., secret: _Optional[bytes] = ..., round: _Optional[int] = ..., roster: _Optional[_Iterable[bytes]] = ..., sync_digest: _Optional[bytes] = ..., sync_round: _Optional[int] = ...) -> None: ...

class Addresses(_message.Message):
    __slots__ = ("addresses", "expires", "relay")
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    RELAY_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    expires: float
    relay: bool
    def __init__(self, addresses: _Optional[_Iterable[str]] = ..., expires: _Optional[float] = ..., relay: bool = ...) -> None: ...
