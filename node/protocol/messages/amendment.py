"""The body of an amendment, with which a founder changes its running swarm."""

import json
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from dgrpo.node.protocol.messages.wire import Reason, Refused
from dgrpo.node.swarm.identity import checked_peer_id, short
from dgrpo.node.swarm.section import Name, Section

Round = Annotated[int, Field(ge=0, lt=2**63)]


class Amendment(Section):
    """It does one thing: changes settings, names the last round, or removes a peer."""

    # Amendments count from 1, so that none can be agreed twice or out of order.
    number: Round
    settings: dict[Name, int | float | Name] = Field(default={})
    # An earlier round than that of its block, such as 0, stands for that round.
    stop_round: Round | None = None
    remove: Annotated[str, AfterValidator(checked_peer_id)] | None = None

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if bool(self.settings) + (self.stop_round is not None) + (self.remove is not None) != 1:
            raise ValueError("an amendment does one thing")
        return self

    @property
    def encoded(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    @property
    def text(self) -> str:
        """What it does, for the operator."""
        if self.remove:
            return f"remove {short(self.remove)}"
        if self.settings:
            return "set " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in self.settings.items())
        return f"stop after round {self.stop_round}" if self.stop_round else "stop"


def decode_amendment(body: bytes) -> Amendment:
    try:
        return Amendment.model_validate_json(body)
    except ValidationError:
        raise Refused(Reason.MALFORMED, "an amendment is unreadable") from None
