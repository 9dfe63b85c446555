"""A founder changes, thins and stops a swarm of real nodes, with the commands that the README shows."""

import json
import signal
import subprocess
import time

import pytest
from support.nodes import COMMAND, PATIENCE, SMALL, agreed_digests, run, run_json, set_flags, train_together
from support.paths import ROOT

from dgrpo.node.protocol.context import SERVING

pytestmark = pytest.mark.walkthrough

REWARD = """
def has_answer(completions, answer, **kwargs):
    return [float(f" {right} " in reply[0]["content"]) for reply, right in zip(completions, answer)]
"""
UNLIKE = {
    "plain": {"prefix": ["env", "DGRPO_KERNELS=plain"]},
    "oldest": {"prefix": ["env", "ATEN_CPU_CAPABILITY=default"]},
    "laptop": {},
}


def refusal(*arguments):
    done = run(*arguments)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def output(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_all_end_on_one_digest_that_replay_confirms(nodes, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    files = ["--data", ROOT / "examples/sums.csv", "--reward", tmp_path / "reward.py"]
    settings = SMALL | {
        "grpo.group": 8,
        "grpo.lr": 2e-4,
        "min_members": 4,
        "grace": 10,
        "spot_check_every": 3,
    }
    founder = nodes.start("founder", *files, *set_flags(settings), "--keep-rounds=0")
    joining, home = ["--join", founder.invite(uses=4), *files], ["--home", founder.home]
    plain, oldest, laptop = (nodes.start(name, *joining, **options) for name, options in UNLIKE.items())
    train_together([founder, plain, oldest, laptop], rounds=1)
    away_since = laptop.pause().round

    assert "only the founder" in refusal("set", "grpo.lr=1e-4", "--home", plain.home)
    assert "only the founder" in refusal("stop", "--home", plain.home)
    assert "defenses cannot be changed" in refusal("set", "defenses=none", *home)
    assert "can be at most" in refusal("set", "sampling.max_tokens=4095", *home)
    assert "no member is called" in refusal("remove", "nobody", *home)

    assert "grpo.lr is 0.0001. It was 0.0002." in output("set", "grpo.lr=1e-4", *home)
    output("set", "grpo.prompts=5", "grpo.group=6", "sampling.max_tokens=72", *home)
    amended = founder.until(
        lambda status: status.amendments[1:] and status.round >= status.amendments[1].round
    )
    # Many rounds have no signal.
    founder.until(lambda status: status.weights_digest != amended.weights_digest)
    assert "partly used are now used up" in output("remove", plain.status().name, *home)
    assert plain.wait() == 3 and "the founder removed this node" in plain.log
    train_together([founder, oldest], rounds=1)
    stopped = output("stop", *home)
    ends = [founder.finish(), oldest.finish()]
    assert ends[0].weights_digest in stopped and f"Away at the end: {laptop.status().name}" in stopped
    assert "has ended" in refusal("set", "grpo.lr=1e-5", *home)

    serving = nodes.start("oldest")
    serving.until(lambda status: status.state == SERVING)
    # Or it would skip to a snapshot if the swarm got that far, and have no whole ledger to replay.
    ends += [nodes.start("laptop", "--keep-rounds=0").finish(), serving.pause()]
    assert f"{ends[2].name} has the last round" in serving.log
    last, digests = ends[0].round, agreed_digests([founder, plain, oldest, laptop])
    assert {(each.round, each.stop_round, each.weights_digest) for each in ends} == {
        (last, last, digests[last])
    }
    assert away_since < ends[0].amendments[0].round

    summary = founder.summaries()[last]
    assert sum(each.completions for each in summary.senders.values()) == 30
    assert len({digests[each] for each in range(ends[0].amendments[1].round, last + 1)}) > 1
    audit = run_json("replay", "--home", laptop.home)
    assert (audit["round"], audit["weights_digest"], len(audit["amendments"])) == (last, digests[last], 4)

    output("export", tmp_path / "model", *home)
    record = json.loads((tmp_path / "model/dgrpo.json").read_text())
    assert (record["weights_digest"], record["settings"]["grpo.lr"]) == (digests[last], 1e-4)
    assert json.loads((tmp_path / "model/generation_config.json").read_text())["max_new_tokens"] == 72


def test_a_member_resumes_after_the_batch_has_outgrown_the_founding_one(nodes):
    founder = nodes.start("founder", *set_flags(SMALL | {"replicas": 1, "min_members": 2}), "--no-evaluate")
    friend = nodes.start("friend", "--join", founder.invite(), "--no-evaluate")
    train_together([founder, friend], rounds=1)
    output("set", "grpo.prompts=12", "--home", founder.home)
    assert "grpo.decay_rounds=N" in refusal(
        "set", "grpo.schedule=cosine", "grpo.decay_rounds=1", "--home", founder.home
    )
    paused_in = friend.pause().round
    for flags in (["--home", friend.home], ["--home", friend.home / "new", "--join", founder.invite()]):
        checks = run_json("doctor", "--groups=1", *flags)["checks"]
        assert next(each for each in checks if each["check"] == "speed")["figures"]["prompts"] == 12
    friend = nodes.start("friend", "--no-evaluate")
    friend.until(lambda status: status.round > paused_in)
    assert paused_in + 1 in agreed_digests([founder, friend])


def test_a_local_swarm_that_is_thinned_and_stopped_gives_its_result(tmp_path):
    home = ["--home", tmp_path / "node-0"]
    command = [COMMAND, "swarm", "--nodes=2", "--rounds=9999", "--json", "--out", tmp_path, *set_flags(SMALL)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as swarm:
        try:
            assert any("round" in line and "reward" in line and "length" in line for line in swarm.stderr)
            output("remove", run_json("status", "--home", tmp_path / "node-1")["name"], *home)
            stopped = output("stop", *home)
            result = json.loads(swarm.communicate(timeout=PATIENCE)[0])
        finally:
            swarm.terminate()
    assert f"after round {result['rounds']}." in stopped and result["nodes"][0]["weights_digest"] in stopped


@pytest.fixture
def heeded_hang_ups():
    """Under `nohup`, a command would inherit an ignored SIGHUP and wait for good."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_request_ends_with_its_command(nodes, heeded_hang_ups):
    founder = nodes.start("founder", *set_flags(SMALL | {"min_members": 2}), "--no-evaluate")
    founder.until(lambda _: True)
    command = [COMMAND, "stop", "--home", founder.home]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
        assert "asking the members" in waiting.stderr.readline()
        assert "another amendment is waiting" in refusal("set", "grace=5", "--home", founder.home)
        time.sleep(1.5)
        waiting.send_signal(signal.SIGHUP)
        assert "withdrawn" in waiting.stderr.read()
    # The node's own copy of the request has to lapse.
    time.sleep(6)
    friend = nodes.start("friend", "--join", founder.invite(), "--no-evaluate")
    train_together([founder, friend], rounds=1)
    last = founder.status().round + 150
    assert f"will stop after round {last}" in output("stop", "--at", last, "--home", founder.home)
    assert "already" in refusal("stop", "--at", 1, "--home", founder.home)
    output("stop", "--home", founder.home)
    assert founder.finish().round == friend.finish().round < last
