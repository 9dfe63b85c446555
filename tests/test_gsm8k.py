import hashlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow
import pytest
from pyarrow import parquet
from shared_files import shared_file

from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.dataset import load_dataset
from dgrpo.node.tasks.gsm8k import EXAMPLES, Gsm8k
from dgrpo.node.tasks.rows import read_rows, rows_digest
from dgrpo.node.tasks.task import Row

TRAIN = [Row("Café\u2028for 2?", "1 + 1 = 2\n#### 2"), Row("How many?", "#### 1,200")]
TEST = [Row("How far?", "#### 3"), Row("How long?", "#### 4")]

# The hub client reads its settings when it is imported, so each load gets a process.
LOAD_FROM_HUB = """
import dataclasses, json
from dgrpo.node.errors import InputError
from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.dataset import load_dataset
from dgrpo.node.tasks.gsm8k import Gsm8k
try:
    dataset = load_dataset(Gsm8k(TaskSettings()), data=None, eval_data=None, eval_size=1, set_aside=False)
    print(json.dumps(dataclasses.asdict(dataset)))
except InputError as error:
    print(json.dumps({"error": str(error)}))
"""


def parquet_bytes(rows):
    stream = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.Table.from_pylist([asdict(row) for row in rows]), stream)
    return stream.getvalue().to_pybytes()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path)
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def load_from_hub(tmp_path):
    """Loads the task's own rows from a loopback hub that serves the given splits."""

    def load(splits, **variables):
        hub.files = {
            f"/datasets/openai/gsm8k/resolve/main/main/{split}-00000-of-00001.parquet": body
            for split, body in splits.items()
        }
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            **variables,
        }
        return json.loads(subprocess.check_output([sys.executable, "-c", LOAD_FROM_HUB], env=environment))

    with HTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield load
        hub.shutdown()


def test_rows_come_from_the_hub_and_then_from_its_cache(load_from_hub):
    expected = {
        "training": [asdict(row) for row in TRAIN],
        "held_out": [asdict(TEST[0])],
        "digest": rows_digest(TRAIN),
    }
    assert load_from_hub({"train": parquet_bytes(TRAIN), "test": parquet_bytes(TEST)}) == expected
    assert load_from_hub({}, HF_HUB_OFFLINE="1") == expected


@pytest.mark.parametrize(
    ("splits", "variables", "setting"),
    [
        pytest.param({}, {}, "task.data", id="not served"),
        pytest.param({}, {"HF_HUB_OFFLINE": "1"}, "task.data", id="offline"),
        pytest.param({"train": b"<html>Sign in</html>"}, {}, "task.data", id="not parquet"),
        pytest.param({"train": parquet_bytes(TRAIN)}, {}, "task.eval_data", id="no test split"),
    ],
)
def test_a_hub_failure_is_one_line_that_suggests_a_file(load_from_hub, splits, variables, setting):
    [message] = load_from_hub(splits, **variables)["error"].splitlines()
    assert "openai/gsm8k" in message
    assert message.endswith(f"--set {setting}=FILE")


def test_importing_the_task_loads_no_heavy_library():
    script = "import sys, dgrpo.node.tasks.gsm8k, dgrpo.node.tasks.dataset; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"torch", "transformers", "pyarrow", "huggingface_hub"}.isdisjoint(modules)


@pytest.mark.parametrize("examples", range(5))
def test_the_prompt_is_an_instruction_then_examples_then_the_question(examples):
    chat = Gsm8k(TaskSettings(examples=examples)).prompt(TRAIN[1])
    assert [turn["role"] for turn in chat] == ["system", *["user", "assistant"] * examples, "user"]
    assert "</think><answer>" in chat[0]["content"]
    assert chat[-1]["content"] == TRAIN[1].question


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
