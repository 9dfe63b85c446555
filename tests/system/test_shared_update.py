"""The shared update with real processes: its drills, and members that come and go."""

import re
from functools import partial

import pytest
from support import patches
from support.homes import answer
from support.lab_runs import BRIEF, honest_digest
from support.nodes import SMALL, agreed_digests, run, run_json, set_flags, train_together
from support.trainers import lab_run

from dgrpo.node.lab.results import Result

pytestmark = pytest.mark.faults


def clean(settings, rounds):
    return honest_digest(lab_run(settings | {"rounds": rounds}, nodes=1))


def test_a_member_that_signs_false_sums_is_evicted_and_replay_needs_no_sum_to_uphold_that(cli, tmp_path):
    result = Result(**run_json("swarm", "--attack", "gradient", "--out", tmp_path, *set_flags(BRIEF)))
    assert honest_digest(result) == clean(BRIEF, 4) and result.strikes == {"honest": 0, "attacker": 3}
    assert all(node.cpu_seconds > 0 for node in result.nodes)
    audit = answer(cli, "replay", "--home", tmp_path / "node-1")
    assert [(each["cause"], each["upheld"]) for each in audit["strikes"]] == [("gradient", True)] * 3
    shown = answer(cli, "inspect", "--home", tmp_path / "node-1", "--round", 2)
    attacker = result.nodes[3].peer_id
    assert [each["sender"] for each in shown["shares"] if each["strike"]] == [attacker]
    assert all(len(each["signers"]) == 2 and attacker not in each["signers"] for each in shown["pieces"])


@pytest.mark.parametrize("sums", ["corrupt", "withheld"])
def test_a_member_computes_a_sum_whose_only_signer_does_not_serve_it(sums, tmp_path):
    settings = set_flags(BRIEF | {"replicas": 1, "attack.sums": sums})
    result = Result(**run_json("swarm", "--nodes", 2, "--attack", "gradient", "--out", tmp_path, *settings))
    assert honest_digest(result) == clean(BRIEF, 4)
    assert (tmp_path / "node-0/metrics.jsonl").read_text().count('"catching up"') == 2 * 4
    assert ("refused a message" in (tmp_path / "node-0/node.log").read_text()) == (sums == "corrupt")


@pytest.mark.parametrize(
    ("computes", "told"),
    [
        (False, "a spot check of round 1 has failed.*fork --round 0"),
        (True, "the block of round 1.* is false"),
    ],
    ids=["in a spot check", "in place of a fetch"],
)
def test_a_node_that_finds_a_false_sum_names_the_signer_and_does_not_resume(nodes, computes, told):
    rules = set_flags(BRIEF | {"replicas": 1, "spot_check_every": 1, "min_members": 2, "drills": True})
    honest = nodes.start("honest", "--no-evaluate", *rules, patch=partial(patches.computes_sums, computes))
    liar = nodes.start("liar", "--no-evaluate", "--join", honest.invite(), "--attack", "gradient")
    assert honest.wait() == 1, honest.log
    again = run("start", "--home", honest.home)
    assert again.returncode == 1 and "delete" in again.stderr
    for log in (honest.log, again.stderr):
        assert re.search(told, log) and f"{liar.status().name} signed a result" in log


def test_unlike_members_come_and_go_between_steps_and_end_on_one_members_weights(nodes):
    settings = SMALL | {"grpo.updates": 2, "grpo.objective": "gspo", "lora.rank": 2, "grpo.lr": 1e-3}
    rules = set_flags(
        settings | {"min_members": 3, "grace": 3.0, "spot_check_every": 2, "snapshot_every": 10_000}
    )
    founder = nodes.start("founder", "--no-evaluate", *rules)
    join, plain = ["--join", founder.invite(uses=2), "--no-evaluate"], ["env", "DGRPO_KERNELS=plain"]
    swarm = [
        founder,
        nodes.start("lean", *join, "--memory=activations=0"),
        nodes.start("plain", *join, prefix=plain),
    ]
    train_together(swarm, 2)
    swarm[1].kill()
    swarm[2].pause()
    swarm[1:] = [nodes.start("lean", "--no-evaluate"), nodes.start("plain", "--no-evaluate", prefix=plain)]
    train_together(swarm, 2)
    # Whatever step it is in, a node that stops keeps the weights of a whole round.
    last = swarm[1].pause()
    nodes.kill_all()
    assert last.weights_digest == agreed_digests(swarm)[last.round] == clean(settings, last.round)
    assert run_json("replay", "--home", swarm[1].home)["checkpoint_round"] == last.round
    monitors = [
        {at: each.stability for at, each in node.summaries().items() if at <= last.round} for node in swarm
    ]
    assert all(each.items() <= monitors[1].items() for each in monitors)
