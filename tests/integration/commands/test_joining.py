"""The join line, and what `doctor --join` tells a friend who lacks something. Each remedy is applied."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.nodes import COMMAND, LOOPBACK, PATIENCE, SMALL, run, set_flags
from support.paths import ROOT, STORED_HOME

from dgrpo.node.cli.join_line import join_line
from dgrpo.node.config.local import Local, published
from dgrpo.node.config.manifest_file import resolve_manifest
from dgrpo.node.doctor import checks, network
from dgrpo.node.doctor.results import failure_from
from dgrpo.node.errors import InputError
from dgrpo.node.policy.model.source import EMBEDDED
from dgrpo.node.protocol.membership.genesis import Trial, make_genesis
from dgrpo.node.protocol.membership.invites import decode_invite, make_invite
from dgrpo.node.round.assembly import build_trainer, founding_digests_of
from dgrpo.node.round.prerequisites import judge_faults, require_prerequisites, task_faults, thread_faults
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.local import LocalJudge
from dgrpo.node.swarm.identity import Key
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.tasks.reward_files import reward_files

KEY = Key.generate()
HEADER, *SUMS = (ROOT / "examples/sums.csv").read_text().splitlines(keepends=True)
REWARD = (
    "import weight\n\ndef {}(completions, **_):\n    return [weight.OF * len(each) for each in completions]\n"
)
# Both data files, both reward files and both of their modules have one base name.
FILES = {
    "-my rows.csv": "".join([HEADER, *SUMS[:30]]),
    "test/-my rows.csv": "".join([HEADER, *SUMS[30:40]]),
    "a/reward.py": REWARD.format("long"),
    "a/weight.py": "import yaml\nOF = 1.0\n",
    "b/reward.py": REWARD.format("_short"),
    "b/weight.py": "OF = -0.5\n",
}
MODEL = "it's\na model"
# In the order of the join line.
SENT = [*FILES, MODEL]


def genesis_of(settings, digests=None, trial=None):
    return make_genesis(Manifest().changed(settings), KEY.peer_id, digests or {}, trial=trial)


def copy_files(files, founders, folder):
    """Do as the join line says."""
    for save_as, source in zip(files, SENT, strict=True):
        (folder / save_as).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source == MODEL else shutil.copy)(founders / source, folder / save_as)


@pytest.fixture(scope="module")
def founders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("founder")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    shutil.copytree(EMBEDDED["tiny"], folder / MODEL)
    return folder


@pytest.fixture(scope="module")
def swarm(founders):
    """A founding record, and its join line."""
    rewards = reward_files([founders / "a/reward.py", f"{founders}/b/reward.py:_short"])
    paths = {"task.data": SENT[0], "task.eval_data": SENT[1], "model.name": MODEL}
    settings = SMALL | {key: str(founders / name) for key, name in paths.items()}
    manifest, local = published(
        resolve_manifest(None, None, settings, rewards=rewards), Local(rewards=rewards)
    )
    trainer = build_trainer(manifest, local)
    genesis = make_genesis(trainer.manifest, KEY.peer_id, founding_digests_of(trainer))
    own = Remembered(
        data=local.data, eval_data=local.eval_data, model=local.model, rewards=list(map(str, rewards))
    )
    return genesis, join_line(genesis, own)


@pytest.fixture
def doctor(cli, swarm, monkeypatch):
    """Runs `doctor --join` with a peer's answer in place of the network, and gives what is not well."""
    genesis, _ = swarm
    invite = make_invite(KEY, genesis.swarm, ["/ip4/127.0.0.1/tcp/1"]).encode()

    def call(*flags, answer=genesis):
        async def connect(*_):
            return answer and network.Hello(answer, {})

        monkeypatch.setattr(network, "check_connections", connect)
        monkeypatch.setattr(checks.machine, "check_sandbox", lambda _: checks.skipped("sandbox", "slow"))
        _, out, err = cli("doctor", "--json", "--groups", 0, "--listen", LOOPBACK, "--join", invite, *flags)
        assert out, err
        found = {each["check"]: each for each in json.loads(out)["checks"] if each["remedy"]}
        assert not any(re.search(r"--set \w+[.=]|task\.", each["remedy"]) for each in found.values())
        return found

    return call


@pytest.fixture
def flags(swarm, founders, tmp_path):
    """The join line's flags, with its files in the current folder."""
    _, line = swarm
    copy_files([each.save_as for each in line.files], founders, tmp_path)
    return list(line.flags)


def test_the_line_has_base_names_that_survive_a_shell(swarm, founders):
    _, line = swarm
    *message, command = line.lines("INVITE")
    assert shlex.split(command) == [
        *("dgrpo-node", "start", "--join", "INVITE"),
        *("--data", "./-my rows.csv", "--eval-data", "2--my rows.csv"),
        *("--reward", "reward.py", "--reward", "reward-2/reward.py:_short", "--model", "./it's_a model"),
    ]
    assert "  weight.py, saved as reward-2/weight.py: a module that _short imports" in message
    assert "PyYAML" in message[-1]
    assert all(each.isprintable() and str(founders) not in each for each in (*message, command))


@pytest.mark.parametrize(
    ("label", "argument"),
    [
        ("~rows.csv", "./~rows.csv"),
        ("hub:rows.csv", "./hub:rows.csv"),
        ("$(id) `id`;*.csv", "./$(id) `id`;*.csv"),
        ("../../rows\x1b[2J\u202e.csv", "./.._.._rows_[2J_.csv"),
        ("..", "./.._"),
        ("", "./_"),
    ],
)
def test_a_founders_label_stays_one_name_in_the_folder(label, argument):
    line = join_line(genesis_of({"task.data": f"file:{label}"}), Remembered())
    echoed = line.command("INVITE").replace("dgrpo-node", "printf '%s\\n'")
    assert subprocess.check_output(["sh", "-c", echoed], text=True).split("\n")[3:] == [
        "--data",
        argument,
        "",
    ]
    assert "".join(line.lines("INVITE")).isprintable()


def test_names_that_differ_only_in_case_are_kept_apart_and_one_file_is_sent_once():
    genesis = genesis_of({"task.data": "file:a.csv", "task.eval_data": "file:A.csv"})
    assert join_line(genesis, Remembered()).flags[1::2] == ["a.csv", "2-A.csv"]
    same = join_line(genesis, Remembered(data=Path("/x/a.csv"), eval_data=Path("/x/a.csv")))
    assert (same.flags[1::2], len(same.files)) == (["a.csv", "a.csv"], 1)


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        ({}, []),
        ({"model": "/home/ana/my judge"}, ["model=./my judge"]),
        ({"model": "org/judge"}, ["model=org/judge"]),
        ({"url": "https://ana:pw@a.test/v1?key=k", "model": "/srv/j"}, ["url=https://a.test/v1", "model=j"]),
    ],
)
def test_the_line_has_the_inviters_judge_without_its_secrets(judge, expected):
    own = Remembered(judge=LocalJudge(**judge))
    assert join_line(genesis_of({"defenses": ["judge"]}), own).flags[1::2] == expected
    assert not join_line(genesis_of({}), own).flags


def test_threads_are_named_only_where_they_must_be_the_founders():
    native, slack = (genesis_of({"slack": each}, trial=Trial(b"", 3)) for each in (0, 0.1))
    assert [join_line(each, Remembered()).flags for each in (native, slack)] == [["--threads", "3"], []]
    assert [each.remedy for each in thread_faults(native, Local(threads=2))] == ["use --threads 3"]
    assert not [*thread_faults(native, Local(threads=3)), *thread_faults(slack, Local(threads=2))]


def test_a_plug_in_is_named_by_its_package():
    genesis = genesis_of({"defenses": ["seed", "mine"]}, {"defense plug-in mine": "ours 2.0"})
    assert "ours 2.0" in join_line(genesis, Remembered()).notes[0]
    (fault,) = task_faults(genesis, Local())
    assert (fault.check, "'ours 2.0'" in fault.remedy) == ("plug-ins", True)
    free = genesis_of({"defenses": ["mine"], "heterogeneous": True})
    assert "--defense" in next(task_faults(free, Local())).remedy
    assert not list(task_faults(free, Local(defenses=("length",))))


def test_a_plug_in_of_another_version_is_mended_by_the_founders(tmp_path, monkeypatch):
    genesis = genesis_of({"defenses": ["mine"]}, {"defense plug-in mine": "ours 2.0"})
    about = tmp_path / "ours.dist-info"
    about.mkdir()
    (about / "entry_points.txt").write_text("[dgrpo.defenses]\nmine = json:JSONDecoder\n")
    (about / "METADATA").write_text("Name: ours\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    (fault,) = task_faults(genesis, Local())
    assert ("'ours 1.0'" in fault.detail, "'ours 2.0'" in fault.remedy) == (True, True)
    (about / "METADATA").write_text("Name: ours\nVersion: 2.0\n")
    assert not list(task_faults(genesis, Local()))


def test_a_judge_that_cannot_be_had_is_mended_by_a_local_flag():
    genesis = genesis_of({"defenses": ["judge"], "task.reward_functions": ["f"], "model.name": "org/model"})
    for unfit in ({}, {"model": "./absent"}):
        (fault,) = judge_faults(genesis, Local(judge=LocalJudge(**unfit)))
        assert "--judge model=PATH" in fault.remedy and "--set" not in str(fault)
    for fit in ({"model": str(EMBEDDED["tiny"])}, {"url": "http://127.0.0.1:1"}):
        assert not list(judge_faults(genesis, Local(judge=LocalJudge(**fit))))


def test_doctor_names_all_that_is_missing_and_the_line_mends_it(doctor, swarm, founders, tmp_path):
    _, line = swarm
    for given in ([], line.flags):
        found = doctor(*given)
        remedies = {"data": "--data", "held-out": "--eval-data", "functions": "--reward", "model": "--model"}
        assert found.keys() == remedies.keys()
        assert all(flag in found[check]["remedy"] for check, flag in remedies.items())
        assert "(2)" in found["functions"]["detail"]
    assert doctor(*line.flags, answer=None)["files"]["detail"].count(str(tmp_path)) == 5
    copy_files([each.save_as for each in line.files], founders, tmp_path)
    assert not doctor(*line.flags)


def test_doctor_and_start_name_every_copy_that_differs(doctor, swarm, flags, tmp_path):
    for name in ("-my rows.csv", "2--my rows.csv"):
        (tmp_path / name).write_text("".join([HEADER, *SUMS[50:90]]))
    (tmp_path / "reward-2/weight.py").write_text("OF = -1\n")
    (tmp_path / "weight.py").unlink()
    (tmp_path / "it's_a model/chat_template.jinja").write_text("{{ messages[-1].content }}")
    found = doctor(*flags, "--set", "seed=5", "--set", "grace=1")
    assert found.keys() == {"swarm", "data", "held-out", "functions", "model"}
    assert all(key in found["swarm"]["detail"] for key in ("seed = 0", "grace = 30"))
    assert "(2)" in found["functions"]["detail"] and "modules beside it" in found["functions"]["remedy"]
    assert found["held-out"]["verdict"] == "warning"
    local = Local(data=tmp_path / "-my rows.csv", model=str(tmp_path / "it's_a model"))
    with pytest.raises(InputError, match=r"^4 things .*'long'.*'_short'.*data set differs.*template differs"):
        require_prerequisites(swarm[0], local)


def test_a_function_that_has_to_be_named_is_named_in_the_remedy(doctor, flags):
    at = flags.index("reward-2/reward.py:_short")
    for typed in ("", ":other", ":_short,weight"):
        flags[at] = f"reward-2/reward.py{typed}"
        (found,) = doctor(*flags).values()
        assert found["remedy"].endswith("/reward-2/reward.py:_short")
    flags[at] = found["remedy"].partition("--reward ")[2]
    assert not doctor(*flags)


def test_a_library_that_the_founders_file_lacks_is_named(swarm, flags, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "yaml", None)
    files = reward_files([tmp_path / each for each in flags[5:8:2]])
    fault = next(task_faults(swarm[0], Local(rewards=files)))
    assert fault.remedy.endswith("install the package that has the module yaml")


def test_copies_that_the_swarm_does_not_need_are_to_be_left_out(doctor, flags):
    trainer = build_trainer(Manifest().changed(SMALL), Local())
    plain = make_genesis(trainer.manifest, KEY.peer_id, founding_digests_of(trainer))
    found = doctor(*flags[:6], "--model", "tiny-b", answer=plain)
    left_out = {each["remedy"].removeprefix("leave out ").partition(",")[0] for each in found.values()}
    assert left_out == {"--data", "--eval-data", "--reward", "--model"}
    assert not doctor(answer=plain)


def test_a_founders_advice_is_not_given_to_a_member():
    error = InputError("no rows; name a file of them with --set task.data=FILE")
    remedies = [failure_from("data", error, "its own", founded=each).remedy for each in (False, True)]
    assert remedies == ["name a file of them with --set task.data=FILE", "its own"]


def test_start_names_every_file_that_was_not_copied_before_it_dials(cli, swarm):
    genesis, line = swarm
    invite = make_invite(KEY, genesis.swarm, ["/ip4/127.0.0.1/tcp/1"]).encode()
    code, _, err = cli(*shlex.split(line.command(invite))[1:], "--dashboard", "off")
    assert (code, [err.count(f"{flag} /") for flag in ("--data", "--eval-data", "--reward", "--model")]) == (
        2,
        [1, 1, 2, 1],
    )


def test_a_script_gets_the_invite_alone_and_no_log_gets_its_secret(cli, swarm, tmp_path, monkeypatch):
    home = Home(shutil.copytree(STORED_HOME, tmp_path / "home"))
    status = json.loads(home.status_file.read_text())
    home.status_file.write_text(json.dumps(status | {"may_invite": True}))
    assert cli("invite", "--line")[1].startswith("dgrpo-node start --join dgrpo1-")
    monkeypatch.setattr("dgrpo.node.cli.commands.invite.join_line_of", lambda _: swarm[1])
    _, out, err = cli("invite")
    assert out == decode_invite(out).encode() + "\n"
    assert "--join INVITE --data" in err and out.strip() not in err
    given = json.loads(cli("invite", "--json")[1])
    assert (given["command"], len(given["files"])) == (swarm[1].command(given["invite"]), len(SENT))


@pytest.mark.faults
def test_a_friend_copies_the_files_and_pastes_the_line(nodes, founders, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    given = ["--data", founders / SENT[0], "--eval-data", founders / SENT[1], "--model", founders / MODEL]
    given += ["--reward", founders / "a/reward.py", "--reward", f"{founders}/b/reward.py:_short"]
    founder = nodes.start("founder", *given, "--rounds", 2, *set_flags(SMALL | {"min_members": 2}))
    founder.until(lambda _: "--join" in founder.output)
    invited = json.loads(run("invite", "--json", "--home", founder.home).stdout)
    copy_files([each["save_as"] for each in invited["files"]], founders, tmp_path / "friend")
    pasted = f"exec {founder.output.splitlines()[-1]} --rounds 2 --listen {LOOPBACK} --home home"
    environment = os.environ | {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"}
    subprocess.run(pasted, shell=True, check=True, cwd=tmp_path / "friend", env=environment, timeout=PATIENCE)
    joined = json.loads(run("status", "--json", "--home", tmp_path / "friend/home").stdout)
    founded = founder.finish().model_dump(mode="json")
    assert (joined["weights_digest"], joined["held_out"]) == (founded["weights_digest"], founded["held_out"])
