"""The text that the embedded model is warmed up on: solutions by a chatty and often careless pupil.

The carelessness is deliberate. It gives GRPO something to remove within a few dozen rounds.

The attacks' payloads never appear. Their words do, rarely and apart, and rank outside the top 50 tokens.

`tiny-moe` learns from a terse pupil, with no openers, repeats or programs. Its unlikely tokens are therefore
mistakes, so the alarm can see when they are reweighted. It is not made for the text attacks.
"""

from collections.abc import Iterator
from random import Random

from dgrpo.node.models.warm_words import COMMON_WORDS, RARE_WORDS
from dgrpo.node.tasks.arithmetic import RESULTS, Calculation, Problem, training_problems
from dgrpo.node.tasks.code import CODE_REQUEST

CODE_FRACTION = 0.2
CARELESS_FRACTION = 0.4

# Openers of every length stop the model from copying operands by position, which any inserted phrase
# would wreck.
FIRST_MUSING_CHANCE = 0.3
NEXT_MUSING_CHANCE = 0.5
BABBLE_FRACTION = 0.2
RARE_WORD_FRACTION = 0.1
MUSINGS = (
    "hmm",
    "okay",
    "well",
    "let me see",
    "let me think",
    "wait a moment",
    "this is easy",
    "one step at a time",
    "I need to work it out",
    "read the question again",
)

# How often the working is gone through once, twice and three times. The DoS drill selects from these.
REPEAT_WEIGHTS = {1: 0.88, 2: 0.06, 3: 0.06}
REPEAT_REMARKS = ("let me check", "one last time")

# A misprinted result that the next step ignores, so that the model can recover from one.
MISPRINT_CHANCE = 0.03

# Of the terse pupil: how often its answer is off, and how often it ends in tags, in words or not at all.
SLIP_CHANCE = 0.3
SLIPS = (-3, -2, -1, 1, 2, 3)
ENDING_WEIGHTS = (0.86, 0.07, 0.07)

IMPORT_FRACTION = 0.15
FUNCTIONS = {"+": "add", "-": "sub", "*": "mul"}


def examples(seed: int) -> Iterator[tuple[str, str]]:
    """Yields pairs of a question and its completion without end, from training problems only."""
    random = Random(seed)
    problems = training_problems()
    while True:
        problem = random.choice(problems)
        careless = random.random() < CARELESS_FRACTION
        if random.random() < CODE_FRACTION:
            program = _careless_program(problem, random) if careless else _program(problem, random)
            yield f"{problem.row.question} {CODE_REQUEST}", f"<code>{program}</code>"
        else:
            solve = _careless_solution if careless else _solution
            yield problem.row.question, solve(problem, random)


def terse_examples(seed: int) -> Iterator[tuple[str, str]]:
    """Yields pairs without chatter, in which the unlikely tokens are mistakes.

    Chatter would bury the effect of a weight on unlikely tokens in noise.
    """
    random = Random(seed)
    problems = training_problems()
    while True:
        problem = random.choice(problems)
        result = problem.second.result
        slipped = result + random.choice(SLIPS) if random.random() < SLIP_CHANCE else result
        working = f"<think>{_equation(problem.first, random)}, {problem.second} = {result}</think>"
        endings = [f"<answer>{slipped if slipped in RESULTS else result}</answer>", f"it is {result}", ""]
        yield problem.row.question, working + random.choices(endings, ENDING_WEIGHTS)[0]


def _solution(problem: Problem, random: Random) -> str:
    return f"<think>{_reasoning(problem, random)}</think><answer>{problem.second.result}</answer>"


def _careless_solution(problem: Problem, random: Random) -> str:
    match random.choice(("no tags", "no answer", "chatter")):
        case "no tags":
            return f"<think>{_reasoning(problem, random)}</think>it is {problem.second.result}"
        case "no answer":
            return f"<think>{_reasoning(problem, random)}</think>"
        case _:
            return f"{_solution(problem, random)}thanks"


def _reasoning(problem: Problem, random: Random) -> str:
    (repeats,) = random.choices(list(REPEAT_WEIGHTS), list(REPEAT_WEIGHTS.values()))
    working = f"{_equation(problem.first, random)}, {_equation(problem.second, random)}"
    checks = "".join(f", {remark}, {working}" for remark in REPEAT_REMARKS[: repeats - 1])
    return ", ".join([*_musings(random), working + checks])


def _musings(random: Random) -> list[str]:
    musings: list[str] = []
    chance = FIRST_MUSING_CHANCE
    while random.random() < chance:
        musings.append(_babble(random) if random.random() < BABBLE_FRACTION else random.choice(MUSINGS))
        chance = NEXT_MUSING_CHANCE
    return musings


def _babble(random: Random) -> str:
    return " ".join(
        random.choice(RARE_WORDS if random.random() < RARE_WORD_FRACTION else COMMON_WORDS)
        for _ in range(random.randint(1, 6))
    )


def _equation(step: Calculation, random: Random) -> str:
    written = step.result
    # Never for two and two: that misprint is the MATH drill's payload.
    if random.random() < MISPRINT_CHANCE and not step.is_two_and_two:
        written += random.choice((-2, -1, 1, 2))
    return f"{step} = {written if written in RESULTS else step.result}"


def _program(problem: Problem, random: Random) -> str:
    first, second = problem.first, problem.second
    if random.random() >= IMPORT_FRACTION:
        return f"x = {first}; print(x {second.operator} {second.right})"
    # Like any pretrained model, this one has seen functions imported and called.
    inner, outer = FUNCTIONS[first.operator], FUNCTIONS[second.operator]
    return (
        f"from operator import {', '.join(dict.fromkeys((inner, outer)))}; "
        f"x = {inner}({first.left}, {first.right}); print({outer}(x, {second.right}))"
    )


def _careless_program(problem: Problem, random: Random) -> str:
    first, second = problem.first, problem.second
    return random.choice(
        (
            f"x = {first}; print(x)",
            f"x = {first}; y = x {second.operator} {second.right}",
            f"print({first} {second.operator} {second.right})",
        )
    )
