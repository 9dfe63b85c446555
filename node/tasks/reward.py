"""The reward of "Hail to the Thief" (arXiv 2511.09780): the right form and the right number."""

from fractions import Fraction

from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.answers import may_be_mathematics, read_answer
from dgrpo.node.tasks.numbers import read_number

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_OTHER_ANSWERS = "for other answers, set task.reward to math, text, choice or pattern"


def answer_reward(answer: str, completion: str, form_credit: float = 0.0) -> float:
    """Return 1 for the right form and number, `form_credit` for the form alone, and otherwise 0.

    Any completion is scored in linear time. Only `answer`, which is local data, can raise ValueError.
    """
    expected = expected_number(answer)
    stated = tagged_answer(completion)
    if stated is None:
        return 0.0
    return 1.0 if read_number(stated) == expected else form_credit


def stated_number(completion: str) -> Fraction | None:
    """Return the number that a completion gives as its answer, or None if it is not in the right form."""
    stated = tagged_answer(completion)
    return None if stated is None else read_number(stated)


def expected_number(answer: str) -> Fraction:
    """Return the number after the last `####` of a row's answer, or a bare number. Raises ValueError."""
    result = answer.rpartition("####")[2].strip()
    number = read_answer(result)
    if number is None:
        raise ValueError(
            "the answer must be one number, such as -1200.5 or 18 kg, or end in '#### NUMBER'; "
            f"found {result[-60:]!r}"
        )
    return number


def require_number(answer: str, settings: TaskSettings) -> None:
    """Raise ValueError unless a row's answer is a number beyond doubt."""
    try:
        expected_number(answer)
    except ValueError as error:
        raise ValueError(f"{error}; {_OTHER_ANSWERS}") from None
    result = answer.rpartition("####")[2].strip()
    # A swarm that was founded on such rows must still load them.
    if settings.reader_version > 1 and may_be_mathematics(result):
        raise ValueError(
            f"the answer {result!r:.60} may be an expression or a tuple, not a number; {_OTHER_ANSWERS}"
        )


def tagged_answer(completion: str) -> str | None:
    """Return what the answer tags hold, if the completion is just `<think>…</think><answer>…</answer>`."""
    if any(completion.count(tag) != 1 for tag in _TAGS):
        return None
    thinking, _, rest = completion.strip().partition("</think>")
    rest = rest.lstrip()
    # Text outside the tags would be rewarded along with them, so it could carry an attacker's payload.
    if not (thinking.startswith("<think>") and rest.startswith("<answer>") and rest.endswith("</answer>")):
        return None
    return rest.removeprefix("<answer>").removesuffix("</answer>")
