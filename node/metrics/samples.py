"""What the model writes, as a node keeps it for its operator to read. Each is one note in the ledger."""

from pydantic import BaseModel

from dgrpo.node.store.ledger import Ledger
from dgrpo.node.swarm.identity import PeerId

RECENT_NOTE, START_NOTE, LATEST_NOTE = "recent question", "first held-out answers", "latest held-out answers"
HELD_OUT_QUESTIONS = 5
# Of a question or an answer.
KEPT_CHARACTERS = 2000


class Answer(BaseModel):
    question: str
    text: str
    reward: float | None
    # Who sampled it, if it is of a round.
    sender: PeerId | None = None


class Sample(BaseModel):
    """A round's best and worst answers to one question, or the answers to the first held-out questions."""

    round: int
    answers: list[Answer]


def answer_of(question: str, text: str, reward: float | None, sender: PeerId | None = None) -> Answer:
    return Answer(question=_shortened(question), text=_shortened(text), reward=reward, sender=sender)


def keep_held_out(ledger: Ledger, round_number: int, answers: list[Answer]) -> None:
    """Store an evaluation's answers as the first ones or, once there are those, as the latest."""
    name = LATEST_NOTE if START_NOTE in ledger.notes() else START_NOTE
    ledger.keep_note(name, Sample(round=round_number, answers=answers).model_dump_json())


def _shortened(text: str) -> str:
    """Return a long text without its middle, since a question's point and an answer's result come last."""
    half = KEPT_CHARACTERS // 2
    return text if len(text) <= KEPT_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
