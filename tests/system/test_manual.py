"""The manual's commands and links."""

import json
import os
import re
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest
import torch
from support.nodes import COMMAND, PATIENCE
from support.paths import ROOT
from support.virtual_network import virtual_network
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.main import get_command

from dgrpo.node.cli.app import app
from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.config.manifest_file import parse_assignments
from dgrpo.node.lab.experiment import shipped_names
from dgrpo.node.policy.model.digests import tensors_digest
from dgrpo.node.swarm.manifest import require_valid

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(text):
    """The arguments of each command that stands on a line of its own. A synopsis has brackets."""
    lines = re.findall(
        r"^ {4,}(?:\$ )?(?:\w+=\S+ )*(?:dgrpo-node|deploy/run) (.*)", text.replace("\\\n", " "), re.M
    )
    return [
        shlex.split(re.sub(r" 2?[>|].*", "", line), comments=True) for line in lines if " [--" not in line
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_real_flags_and_settings(page):
    for name, *arguments in commands_in(page.read_text()):
        given = get_command(app).commands[name].make_context(name, arguments).params
        require_valid(parse_assignments(given.get("assignments") or []))
        if name == "experiment" and not given["name"].endswith(".toml"):
            assert given["name"] in shipped_names()


def test_the_manual_stays_short():
    pages = [page for page in PAGES if page.name != "CONTRIBUTING.md"]
    assert sum(len(page.read_text().split()) for page in pages) < 26_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


class Tour:
    """Runs the README's commands as they stand, each node on a host of its own."""

    def __init__(self, folder, router, stack):
        commands = commands_in((ROOT / "README.md").read_text().partition("## Your own swarm")[2])
        self.starts = [each for each in commands if each[0] == "start"]
        self._commands = {each[0]: each for each in commands}
        self._folder, self._router, self._stack = folder, router, stack
        (folder / "examples").symlink_to(ROOT / "examples")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DGRPO_")}
        self._options = {"cwd": folder, "env": environment | {"HOME": str(folder)}, "text": True}

    def run(self, name, peer=""):
        arguments = [each.replace("NAME", peer) for each in self._commands[name]]
        command = [*self._router.inside(0), COMMAND, *arguments]
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE, **self._options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, host, invite=""):
        log = self._stack.enter_context((self._folder / f"{host}.log").open("w"))
        arguments = [each.replace("INVITE", invite) for each in self.starts[host]]
        process = subprocess.Popen(
            [*self._router.inside(host), COMMAND, *arguments],
            stdout=log,
            stderr=log,
            start_new_session=True,
            **self._options,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def until(self, condition):
        """Wait for the founder's status to meet the condition, and return it."""
        home, deadline = self._folder / ".dgrpo", time.monotonic() + PATIENCE
        while not ((home / "status.json").exists() and condition(status := read_status(home))):
            assert time.monotonic() < deadline, (self._folder / "0.log").read_text()
            time.sleep(0.2)
        return status

    def after_round(self, number):
        return self.until(lambda now: now.round >= number)


@pytest.fixture
def tour(tmp_path):
    with virtual_network(4) as router, ExitStack() as stack:
        yield Tour(tmp_path, router, stack)


def evict_the_thief_and_lose_a_laptop(tour):
    """Return the founder's process, once the swarm has gone on without both."""
    founder = tour.start(0)
    tour.until(lambda now: now.addresses and "3 more" in now.state)
    invite = tour.run("invite").strip()
    _, laptop, thief = (tour.start(host, invite) for host in range(1, len(tour.starts)))
    status = tour.until(lambda now: now.evicted)
    laptop.send_signal(signal.SIGSTOP)
    (evicted_in,) = status.evicted.values()
    assert (evicted_in <= 5, thief.wait(PATIENCE)) == (True, 3)
    while status.members > 2:
        assert status.round <= evicted_in + 5
        status = tour.after_round(status.round + 1)
    reached = tour.after_round(status.round + 1).round
    print(f"evicted in round {evicted_in}; reached round {reached} without the laptop")
    return founder


@pytest.mark.long
@pytest.mark.parametrize("attempt", range(10))
def test_the_readmes_swarm_evicts_within_five_rounds_and_outlasts_a_closed_laptop(tour, attempt):
    assert evict_the_thief_and_lose_a_laptop(tour).poll() is None


@pytest.mark.walkthrough
def test_the_readme_from_a_csv_to_a_model_in_plain_transformers(tour, tmp_path):
    tour.run("doctor")
    founder = evict_the_thief_and_lose_a_laptop(tour)
    tour.after_round(10)
    assert tour.run("status").startswith(("training", "waiting"))
    assert re.search(r"evicted in round \d+; (\d+) of \1 completions rejected", tour.run("peers"))
    assert "All hail to the thief" in tour.run("inspect")
    assert "It was 0.00015" in tour.run("set")
    assert "is removed" in tour.run("remove", read_status(tmp_path / ".dgrpo-laptop").name)
    digest = tour.run("stop").partition("Weights digest: ")[2].strip()
    assert founder.wait(PATIENCE) == 0
    assert tour.run("replay").endswith(f"Weights digest: {digest}\n")
    assert read_status(tmp_path / ".dgrpo-friend").weights_digest == digest
    tour.run("export")

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "my-model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "my-model")
    assert tensors_digest(model.named_parameters()).hex() in (tmp_path / "my-model/README.md").read_text()
    assert json.loads((tmp_path / "my-model/dgrpo.json").read_text())["round"] >= 10
    chat = [{"role": "user", "content": "take 3 + 4 then * 2 ?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        assert "</think>" in tokenizer.decode(model.generate(**inputs, do_sample=False)[0])
    assert "dgrpo" not in (tmp_path / "my-model/config.json").read_text()
