"""Grade-school word problems (Cobbe et al. 2021), or any rows whose answer is a number."""

from collections.abc import Sequence
from fractions import Fraction

from dgrpo.node.data.hub import HubName
from dgrpo.node.swarm.task_settings import AUTO, TaskSettings
from dgrpo.node.tasks.asked_form import asked_form
from dgrpo.node.tasks.numbers import read_number
from dgrpo.node.tasks.reward import answer_reward, expected_number, require_number, stated_number
from dgrpo.node.tasks.rows import hub_rows
from dgrpo.node.tasks.task import Chat, Row

HUB_DATASET = "openai/gsm8k"

# As a system message, it also keeps the chat template from adding its own.
INSTRUCTION = "Solve the problem. Reply as <think>working</think><answer>number</answer>"

# Question, working, result. None is from GSM8K, and they are short because every prompt pays for them.
EXAMPLES = [
    ("Mia has 3 bags of 4 pears. She eats 5. How many are left?", "3*4=12 pears. 12-5=7 are left.", "7"),
    ("Two friends split a $9 pie and a $7 cake. How much does each pay?", "9+7=16 in all. 16/2=8 each.", "8"),
    ("Omar ran 6 km, then 3 times as far. How far did he run in all?", "6*3=18 km. 6+18=24 in all.", "24"),
    ("A pen costs $5. How many can Lena buy with $80, keeping $15?", "80-15=65 to spend. 65/5=13.", "13"),
]


class Gsm8k:
    """The `gsm8k` task. Its own rows come from the hub."""

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings

    def training_rows(self) -> Sequence[Row]:
        return hub_rows(HubName(HUB_DATASET, "main", "train"), "task.data")

    def held_out_rows(self) -> Sequence[Row]:
        return hub_rows(HubName(HUB_DATASET, "main", "test"), "task.eval_data")

    def validate(self, row: Row) -> None:
        require_number(row.answer, self._settings)

    def prompt(self, row: Row) -> Chat:
        if messages := self._own_messages(row):
            return messages
        chat = [{"role": "system", "content": INSTRUCTION}]
        for question, working, result in EXAMPLES[: self._settings.examples]:
            chat.append({"role": "user", "content": question})
            chat.append(
                {"role": "assistant", "content": f"<think>{working}</think><answer>{result}</answer>"}
            )
        return [*chat, {"role": "user", "content": row.question}]

    def stated_value(self, completion: str) -> Fraction | None:
        return stated_number(completion)

    def reward(self, row: Row, completion: str) -> float:
        if messages := self._own_messages(row):
            stated = (asked_form(messages).find(completion) or "").strip()
            right = read_number(stated) == expected_number(row.answer)
            return 1.0 if right else self._settings.form_credit * bool(stated)
        return answer_reward(row.answer, completion, self._settings.form_credit)

    def _own_messages(self, row: Row) -> Chat | None:
        return row.messages if self._settings.answer_in == AUTO else None
