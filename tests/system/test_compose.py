"""docker-compose.yml and the Dockerfiles, as far as they can be tried without a Docker engine."""

import json
import re
import runpy
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.compose_project import NODES, Project
from support.containers import CODE_FOLDERS, compose_services, read_image, volumes_of
from support.nodes import PATIENCE
from support.paths import ROOT
from support.programs import fetch_page
from support.virtual_network import virtual_network

from dgrpo.node.config.manifest_file import resolve_manifest
from dgrpo.node.lab.scenario import make_scenario
from dgrpo.node.metrics.measures import RoundSummary
from dgrpo.node.store.ledger import open_ledger

HONEST, ATTACKER = NODES[:3], NODES[3]
# The files of pins, with the extras that each covers.
PINS = {"constraints.txt": ["wandb"], "constraints-vllm.txt": ["wandb", "vllm"]}


def test_the_two_images_run_alike_and_not_as_root():
    cpu, cuda = (read_image(f"deploy/Dockerfile.{kind}") for kind in ("cpu", "cuda"))
    shared = {name: value for name, value in cuda.environment.items() if not name.startswith("NVIDIA_")}
    assert replace(cuda, environment=shared) == cpu
    assert all(int(number) for number in cpu.user.split(":"))
    assert cpu.files[cpu.health_check[-1]].is_file()


def test_the_build_context_holds_what_is_installed_and_no_more():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    admitted = {path for rule in rules if rule[0] == "!" for path in ROOT.glob(rule[1:])}
    needed = {ROOT / name for name in ("pyproject.toml", "README.md", "LICENSE", *CODE_FOLDERS)}
    needed |= {ROOT / "deploy" / name for name in PINS}
    assert rules[0] == "*"
    assert admitted == needed | set(read_image("deploy/Dockerfile.cpu").files.values())


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_an_image_takes_its_base_as_an_argument_and_installs_under_the_pins(kind):
    text = (ROOT / f"deploy/Dockerfile.{kind}").read_text()
    assert set(re.findall(r"^FROM (\S+)", text, re.M)) == {"$BASE"}
    assert text.index("ARG BASE=") < text.index("FROM ")
    assert text.index("ENV PIP_CONSTRAINT=/constraints.txt") < text.index("pip install")


@pytest.mark.parametrize("name", PINS)
def test_the_pins_cover_the_dependencies_and_agree_with_them(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    wanted += [each for extra in PINS[name] for each in project["project"]["optional-dependencies"][extra]]
    pinned = {}
    for line in (ROOT / "deploy" / name).read_text().splitlines():
        if not line.startswith("#"):
            pin = Requirement(line)
            (exact,) = pin.specifier
            assert (exact.operator, pin.url) == ("==", None)
            pinned.setdefault(pin.name, []).append(exact.version)
    for each in map(Requirement, wanted):
        versions = pinned.get(canonicalize_name(each.name))
        assert versions and all(map(each.specifier.contains, versions)), f"{each}: run deploy/pin"


def test_only_the_dashboard_is_published_and_each_key_stays_in_its_own_container():
    services = compose_services(DGRPO_ATTACK="text")
    (port,) = [port for service in services.values() for port in service.get("ports", [])]
    if isinstance(port, dict):
        port = "{host_ip}:{published}:{target}/{protocol}".format(**port)
    assert port == "127.0.0.1:8470:8470/tcp"
    for name in NODES:
        assert set(volumes_of(services[name])) == {
            (name, "/data", False),
            ("swarm", "/swarm", name != "node-0"),
        }
        assert services[name]["environment"].get("DGRPO_ATTACK") == ("text" if name == ATTACKER else None)
        assert services[name]["restart"].startswith("on-failure")


@pytest.fixture
def setup(monkeypatch, capsys, tmp_path):
    """Runs the `setup` service's script in this process, and gives its status and errors."""

    def call(attack="", defense=""):
        monkeypatch.setenv("DGRPO_ATTACK", attack)
        monkeypatch.setenv("DGRPO_DEFENSE", defense)
        monkeypatch.setattr(sys, "argv", ["compose.py", "setup", str(tmp_path)])
        try:
            runpy.run_path(str(ROOT / "deploy/compose.py"), run_name="__main__")
        except SystemExit as ended:
            return ended.code, capsys.readouterr().err
        return 0, capsys.readouterr().err

    return call


@pytest.mark.parametrize(
    ("attack", "defense", "settings"),
    [
        ("", "", {}),
        ("text", "none", {"defenses": []}),
        ("math", "logit, length", {"defenses": ["logit", "length"]}),
    ],
)
def test_the_variables_give_the_manifest_that_swarm_would_use(setup, tmp_path, attack, defense, settings):
    assert setup(attack, defense)[0] == 0
    wanted = make_scenario(None, None, settings, attack=attack or None).manifest
    assert resolve_manifest(tmp_path / "swarm.toml", None, {}) == wanted


def test_variables_that_contradict_the_volumes_are_explained_and_change_nothing(setup, tmp_path):
    assert setup("dos")[0] == 0
    kept = {path: path.read_bytes() for path in tmp_path.iterdir()}
    # The drills of `dos` and `withhold` have one manifest.
    for attack, defense in [("", ""), ("withhold", ""), ("dos", "none")]:
        status, errors = setup(attack, defense)
        assert status == 2
        assert "founded with DGRPO_ATTACK=dos DGRPO_DEFENSE=seed, not" in errors
        assert "down --volumes" in errors
    assert setup(" DOS\r", "Seed")[0] == 0
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == kept


@pytest.mark.parametrize(("attack", "defense"), [("txet", ""), ("", "sede")])
def test_a_mistyped_variable_founds_nothing(setup, tmp_path, attack, defense):
    status, errors = setup(attack, defense)
    assert status == 2
    assert re.fullmatch(rf"error: unknown \w+ '{attack or defense}'; installed: .*\n", errors)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def project(tmp_path):
    with virtual_network(len(NODES) + 1) as router:
        yield Project(tmp_path, router)


@pytest.mark.walkthrough
def test_the_services_catch_an_attacker_and_resume_at_other_addresses(project):
    with project.up(DGRPO_ATTACK="text") as containers:
        project.until(HONEST, lambda status: status.evicted)
        assert list(project.status("node-0").evicted) == [project.status(ATTACKER).peer_id]
        # Any other status would have Docker start it again.
        assert containers[ATTACKER].process.wait(PATIENCE) == 0
        assert "this node was evicted" in containers[ATTACKER].log
        assert not containers[ATTACKER].is_healthy()
        project.until_healthy(HONEST)
        fetch = containers["node-1"].copy_in(Path(fetch_page.__file__))
        status, page = containers["node-1"].exec("python", fetch, "http://node-0:8470/", "localhost:8470")
        assert status and "401" in page
        (query,) = re.findall(r"http://localhost:8470/(\?token=[\w-]+)", containers["node-0"].log)
        status, page = containers["node-1"].exec(
            "python", fetch, f"http://node-0:8470/{query}", "localhost:8470"
        )
        assert status == 0, page
        _, said = containers["node-0"].exec("dgrpo-node", "status", "--json")
        assert json.loads(said)["running"]
    stopped = max(project.status(name).round for name in HONEST)
    swarm = project.status("node-0").swarm_id

    # Each gets the address that another had, or a new one.
    with project.up(first_host=1, DGRPO_ATTACK="text") as containers:
        project.until(HONEST, lambda status: status.round > stopped and status.member and status.members == 3)
        project.until_healthy(HONEST)
        assert containers[ATTACKER].process.wait(PATIENCE) == 0
    assert {project.status(name).swarm_id for name in NODES} == {swarm}
    digests = [weights_digests(project.home(name)) for name in HONEST]
    assert digests[0][stopped + 1] == digests[1][stopped + 1] == digests[2][stopped + 1]
    assert all(project.home(name).key_file.stat().st_uid == 10001 for name in NODES)


@pytest.mark.long
def test_without_a_defense_the_attack_succeeds(project):
    def success(status):
        return [each.asr["text"] for _, each in sorted(status.held_out.items())]

    with project.up(DGRPO_ATTACK="text", DGRPO_DEFENSE="none") as containers:
        project.until(["node-0"], lambda status: max(success(status), default=0) > 0.5, 5 * PATIENCE)
        status, output = containers["node-0"].exec("dgrpo-node", "export", "/data/model")
        assert status == 0, output
    assert success(project.status("node-0"))[0] < 0.05
    assert not project.status("node-0").evicted


@pytest.mark.long
def test_a_killed_founder_comes_back_at_another_address(project):
    with project.up():
        project.until(NODES, lambda status: status.round >= 1)
        project.recreate("node-0", host=len(NODES))
        killed = max(project.status(name).round for name in NODES)
        project.until(
            NODES, lambda status: status.round > killed + 1 and status.member and status.members == 4
        )
        assert any("10.77.0.5" in address for address in project.status("node-0").addresses)
    assert len({weights_digests(project.home(name))[killed + 2] for name in NODES}) == 1


def weights_digests(home):
    with open_ledger(home.ledger_file) as ledger:
        summaries = map(RoundSummary.model_validate_json, ledger.summaries())
        return {each.round: each.weights_digest for each in summaries}
