"""Joining, leaving and resuming, with real processes."""

import json
import shutil
import signal
import stat
from functools import partial

import pytest
from support import patches
from support.nodes import LOOPBACK, SMALL, agreed_digests, run, run_json, set_flags, train_together
from support.trainers import lab_run

from dgrpo.node.policy.model.source import EMBEDDED
from dgrpo.node.swarm.identity import short
from dgrpo.node.swarm.task_settings import TaskSettings
from dgrpo.node.tasks.arithmetic import Arithmetic

# A round long enough that a lone founder does not run far ahead while the others load.
STEADY = SMALL | {"grpo.prompts": 8, "grpo.group": 8}


def digests_by_round(node):
    return {at: each.weights_digest for at, each in node.summaries().items()}


def last_line(node):
    assert node.wait() == 2, node.log
    return node.log.splitlines()[-1]


@pytest.mark.long
def test_a_node_joins_late_survives_a_kill_and_leaves_politely(nodes):
    founder = nodes.start("founder", *set_flags(STEADY))
    founder.until(lambda status: status.round >= 3)
    invite = founder.output.split()[-1]
    joiner = nodes.start("joiner", "--join", invite)
    joined = joiner.until(lambda status: status.members == 2)
    assert joined.round >= 3
    assert stat.S_IMODE((joiner.home / "identity.key").stat().st_mode) == 0o600
    assert invite not in founder.log + joiner.log

    second = run("start", "--home", joiner.home)
    assert (second.returncode, "another node is running" in second.stderr) == (2, True)

    # Two members need both for a quorum, so the founder has to wait, and say for whom.
    joiner.until(lambda status: status.round >= joined.round + 3)
    joiner.kill()
    assert run_json("status", "--home", joiner.home)["state"] == "stopped without warning"
    stuck = founder.until(lambda status: "no answer at" in status.state)
    assert short(joined.peer_id) in stuck.state
    assert "used up" in last_line(nodes.start("freeloader", "--join", invite))
    joiner = nodes.start("joiner")
    founder.until(lambda status: status.round >= stuck.round + 3)

    joiner.process.send_signal(signal.SIGTERM)
    left = joiner.finish()
    founder.until(lambda status: status.members == 1 and status.round > left.round)
    founder.press_ctrl_c()
    founder.finish()
    assert digests_by_round(joiner).items() <= digests_by_round(founder).items()
    in_lab = lab_run(STEADY | {"rounds": left.round}, nodes=1)
    assert left.weights_digest == in_lab.nodes[0].weights_digest

    contradicted = run("start", "--home", founder.home, "--set", "grpo.group=5")
    assert contradicted.returncode == 2
    assert "this swarm has grpo.group = 8, not 5" in contradicted.stderr


def test_a_joiner_needs_the_same_rows_and_model_but_not_the_same_paths(nodes, cli, tmp_path):
    lines = [json.dumps(row.columns) for row in Arithmetic(TaskSettings()).training_rows()[:60]]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    (tmp_path / "copy.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    (tmp_path / "other.jsonl").write_text("\n".join(lines[1:]))
    for name in ("model", "model-copy", "model-other"):
        shutil.copytree(EMBEDDED["tiny"], tmp_path / name)
    with (tmp_path / "model-other" / "chat_template.jinja").open("a") as template:
        template.write("well")

    files = {"task.data": str(tmp_path / "rows.jsonl"), "model.name": str(tmp_path / "model")}
    founder = nodes.start("founder", "--rounds", "2", *set_flags(SMALL | files | {"min_members": 2}))
    founder.until(lambda status: "1 more to join" in status.state)
    join = ["--join", run_json("invite", "--home", founder.home)["invite"], "--rounds", "2"]

    def refusal(name, *flags):
        code, _, errors = cli("start", "--home", tmp_path / name, "--listen", LOOPBACK, *join, *flags)
        assert code == 2, errors
        return errors

    lacking = refusal("lacking")
    assert "'rows.jsonl'; get a copy and name it with --data" in lacking.splitlines()[-1]
    assert str(tmp_path) not in lacking
    differing = refusal("joiner", "--data", tmp_path / "other.jsonl", "--model", tmp_path / "model-other")
    for part in ("data set", "chat template"):
        assert f"your {part} differs from the swarm's" in differing.splitlines()[-1]

    # The refusals spent neither the home nor the invite.
    joiner = nodes.start(
        "joiner", *join, "--data", tmp_path / "copy.jsonl", "--model", tmp_path / "model-copy"
    )
    joined, founded = joiner.finish(), founder.finish()
    assert (joined.round, joined.weights_digest) == (2, founded.weights_digest)
    assert joined.held_out == founded.held_out


@pytest.mark.long
def test_a_member_that_was_down_while_the_whole_roster_changed_comes_back_by_a_new_invite(nodes):
    rules = SMALL | {"min_members": 3, "grace": 1.0, "max_missed": 1, "inviters": "members"}
    # So that the swarm does not run far ahead while a node loads.
    unhurried = partial(patches.updates_wait, 0.5)
    founder = nodes.start("founder", "--no-evaluate", *set_flags(rules), patch=unhurried)
    join = ["--no-evaluate", "--join", founder.invite(uses=3)]
    second, sleeper = nodes.start("second", *join), nodes.start("sleeper", *join)
    sleeper.until(lambda status: status.round >= 1 and status.member)
    sleeper.kill()
    heir = nodes.start("heir", *join, patch=unhurried)
    heir.until(lambda status: status.member)
    for node in (second, founder):
        node.press_ctrl_c()
        node.finish()
    heir.until(lambda status: status.members == 1)

    sleeper = nodes.start("sleeper", "--no-evaluate", "--join", heir.invite())
    train_together([heir, sleeper], rounds=1)
    assert agreed_digests([heir, sleeper])


@pytest.mark.long
@pytest.mark.parametrize("slack", [0.0, 0.05], ids=["snapshot", "anchor"])
def test_a_late_joiner_fetches_only_adapters(nodes, slack):
    # These rounds are so quick that two snapshots could be replaced while the joiner chooses one.
    flags = ["--no-evaluate", "--keep-snapshots", "8"]
    settings = SMALL | {"lora.rank": 4, "grpo.lr": 1e-3}
    settings |= {"snapshot_every": 25, "slack": slack, "min_members": 1 + bool(slack)}
    founder = nodes.start("founder", *flags, "--keep-rounds", "0", *set_flags(settings))
    swarm = [founder]
    if slack:
        join = ["--join", founder.invite(), *flags]
        swarm.append(nodes.start("scalar", *join, prefix=["env", "ATEN_CPU_CAPABILITY=default"]))
    founder.until(lambda status: status.round > 80)
    joiner = nodes.start("joiner", "--join", founder.invite(), *flags)
    reached = train_together([*swarm, joiner])
    nodes.kill_all()
    assert 20 not in joiner.summaries()
    assert joiner.summaries()[reached].weights_digest == founder.summaries()[reached].weights_digest
    files = list((founder.home / "weights").glob("anchor-*.gz" if slack else "snapshot-*.safetensors"))
    assert files and max(each.stat().st_size for each in files) < 300_000
    assert run_json("replay", "--home", founder.home)["round"] >= reached
