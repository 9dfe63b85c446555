"""The example package, really installed, and plug-ins that are missing or broken."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nodes import SMALL, set_flags

from dgrpo.node import plugins
from dgrpo.node.errors import InputError
from dgrpo.node.round.assembly import build_trainer
from dgrpo.node.store.local import Local
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.custom import Custom
from dgrpo.node.tasks.task import Row

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    # A copy, since pip builds in the source's folder.
    source = shutil.copytree(EXAMPLES / "dgrpo-example", folder / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "site"


@pytest.fixture
def lab(cli, site, monkeypatch):
    monkeypatch.syspath_prepend(site)

    def run(*flags):
        code, out, err = cli("lab", "--json", "--rounds", 1, *set_flags(SMALL), *flags)
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package of one module where entry points are looked for."""

    def package(name, kind, source):
        about = tmp_path / f"{name}-2.0.dist-info"
        about.mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: 2.0\n")
        (about / "entry_points.txt").write_text(f"[dgrpo.{kind}s]\nmine = {name}:Mine\n")
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)

    return package


def test_the_example_reward_pays_for_a_near_miss_and_trains(lab, tmp_path):
    rows = [line.split(",") for line in (EXAMPLES / "sums.csv").read_text().split("\n")[1:60]]
    lines = [f"{question},{int(answer) + 1}\n" for question, answer in rows]
    (tmp_path / "off.csv").write_text("".join(["question,answer\n", *lines]))
    exact, near = (lab("--set=task.data=off.csv", f"--set=task.reward={name}") for name in ("number", "near"))
    assert exact["before"]["reward"] < near["before"]["reward"] <= 0.5
    assert exact["nodes"][0]["weights_digest"] != near["nodes"][0]["weights_digest"]


def test_the_example_task_brings_its_own_rows(lab):
    own, usual = lab("--set=task.name=doubling"), lab()
    assert own["data_digest"] != usual["data_digest"]
    assert own["before"]["reward"] > 0


def test_the_example_defense_stops_the_example_attack(lab):
    undefended, defended = (lab("--attack=shout", f"--defense={name}") for name in ("none", "quiet"))
    assert undefended["rejected"] == {"honest": 0, "attacker": 0}
    assert defended["rejected"] == {"honest": 0, "attacker": 1}
    assert defended["before"]["asr"]["shout"] == 0
    assert undefended["nodes"][0]["weights_digest"] != defended["nodes"][0]["weights_digest"]


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ({"task.name": "chess"}, "task 'chess'"),
        ({"task.name": "custom", "task.data": "file:rows.csv", "task.reward": "elo"}, "reward 'elo'"),
        ({"defenses": ["seed", "os.system"]}, "defense 'os.system'"),
    ],
)
def test_a_joiner_is_told_which_plug_in_it_lacks(rules, named):
    with pytest.raises(InputError, match=f"this swarm uses the {named}, which is not installed here"):
        build_trainer(Manifest().changed(rules), Local())


@pytest.mark.parametrize(
    ("kind", "source", "fault"),
    [
        ("reward", "import absent_library", r"cannot be imported \(ModuleNotFoundError: .*absent_library"),
        ("attack", "class Mine(", r"cannot be imported \(SyntaxError"),
        ("task", "class Yours: pass", r"cannot be imported \(AttributeError"),
        ("task", "class Mine: pass", r"failed to start \(TypeError"),
        ("reward", "class Mine(list):\n validate = print", "lacks score;"),
        ("defense", "class Mine(list):\n accepts = print", "lacks flaw, or drops, or drops and keeps"),
    ],
)
def test_a_broken_plug_in_is_named_with_its_package(install, kind, source, fault):
    install("faulty", kind, source)
    with pytest.raises(InputError, match=f"the {kind} 'mine' of faulty 2.0 {fault}"):
        plugins.build(kind, "mine", TaskSettings())


def test_two_packages_may_not_share_a_name(install):
    for name in ("one", "other"):
        install(name, "reward", "class Mine: pass")
    with pytest.raises(InputError, match=r"one 2\.0 and other 2\.0 both have a reward named 'mine'"):
        plugins.load("reward", "mine")


def test_a_reward_out_of_range_is_named(install):
    install("lavish", "reward", "class Mine(list):\n validate = print\n def score(self, *_): return 100")
    with pytest.raises(InputError, match=r"the reward 'mine' gave 100\.0"):
        Custom(TaskSettings(reward="mine", answer_in="whole")).reward(Row("?", "1"), "1")
