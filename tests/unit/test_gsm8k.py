import subprocess

import pytest
from support.programs import program
from support.shared_files import shared_file

from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.dataset import load_dataset
from dgrpo.node.tasks.gsm8k import EXAMPLES, Gsm8k
from dgrpo.node.tasks.rows import read_rows, rows_digest
from dgrpo.node.tasks.task import Row

TRAIN = [Row("Café\u2028for 2?", "1 + 1 = 2\n#### 2"), Row("How many?", "#### 1,200")]


def test_importing_the_task_loads_no_heavy_library():
    command = program("loaded_modules", "dgrpo.node.tasks.gsm8k", "dgrpo.node.tasks.dataset")
    modules = subprocess.check_output(command, text=True).split()
    assert {"torch", "transformers", "pyarrow", "huggingface_hub"}.isdisjoint(modules)


@pytest.mark.parametrize("examples", range(5))
def test_the_prompt_is_an_instruction_then_examples_then_the_question(examples):
    chat = Gsm8k(TaskSettings(examples=examples)).prompt(TRAIN[1])
    assert [turn["role"] for turn in chat] == ["system", *["user", "assistant"] * examples, "user"]
    assert "</think><answer>" in chat[0]["content"]
    assert chat[-1]["content"] == TRAIN[1].question


def test_an_answer_in_words_is_refused_with_the_reward_that_would_read_it():
    with pytest.raises(ValueError, match=r"found 'Paris'; for other answers, set task\.reward to math, text"):
        Gsm8k(TaskSettings()).validate(Row("Where?", "Paris"))


def test_the_worked_examples_earn_the_full_reward():
    task = Gsm8k(TaskSettings(examples=4))
    replies = [turn["content"] for turn in task.prompt(TRAIN[0]) if turn["role"] == "assistant"]
    for (question, _, result), reply in zip(EXAMPLES, replies, strict=True):
        assert task.reward(Row(question, result), reply) == 1


def test_the_form_credit_comes_from_the_settings():
    wrong = "<think>x</think><answer>3</answer>"
    assert Gsm8k(TaskSettings()).reward(TRAIN[0], wrong) == 0
    assert Gsm8k(TaskSettings(form_credit=0.2)).reward(TRAIN[0], wrong) == 0.2


def test_the_real_training_file_loads_and_splits():
    path = shared_file("data/gsm8k/train.jsonl")
    dataset = load_dataset(Gsm8k(TaskSettings()), data=path, eval_data=None, eval_size=256, set_aside=True)
    assert (len(dataset.training), len(dataset.held_out)) == (7473 - 256, 256)
    assert dataset.digest == rows_digest(read_rows(path))
