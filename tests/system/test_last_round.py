"""A node measures its last round however it ends, and holds nobody up by it."""

import signal
import subprocess
from functools import partial

import pytest
from support import patches
from support.homes import answer
from support.nodes import COMMAND, PATIENCE, SMALL, set_flags, train_together

pytestmark = pytest.mark.faults

# So long that a member which waited for the measurer would outlast the test's patience.
RULES = SMALL | {"min_members": 2, "grace": 10.0 * PATIENCE}


def is_measuring(status):
    return (status.phase, status.state) == ("stopping", f"measuring round {status.round} on held-out prompts")


def test_pause_waits_for_the_figure_and_the_swarm_does_not_and_a_second_signal_skips_it(nodes, cli, tmp_path):
    gate = tmp_path / "gate"
    gated = partial(patches.evaluation_waits, str(gate))
    stayer = nodes.start("stayer", "--evaluate-every", 0, *set_flags(RULES), patch=gated)
    goer = nodes.start("goer", "--evaluate-every", 0, "--join", stayer.invite(), patch=gated)
    train_together([stayer, goer], 1)
    goer.until(lambda status: 0 in status.held_out)
    gate.touch()
    with subprocess.Popen(
        [COMMAND, "pause", "--home", goer.home], stdout=subprocess.PIPE, text=True
    ) as pause:
        try:
            last = goer.until(is_measuring).round
            stayer.until(lambda status: status.round > last + 3 and status.members == 1)
            assert pause.poll() is None
            exporter = subprocess.Popen(
                [COMMAND, "export", tmp_path / "waited", "--home", goer.home, "--round", "last"],
                stderr=subprocess.PIPE,
                text=True,
            )
            assert "is measuring its last round" in exporter.stderr.readline()
        finally:
            gate.unlink()
        said = pause.communicate(timeout=PATIENCE)[0]
    assert "has not measured" not in exporter.communicate(timeout=PATIENCE)[1] and exporter.returncode == 0
    assert f"Its held-out reward is {goer.finish().held_out[last].reward:.3f}" in said
    assert f"measuring round {last} on held-out prompts before stopping" in goer.log

    gate.touch()
    stayer.press_ctrl_c()
    last = stayer.until(is_measuring).round
    stayer.press_ctrl_c()
    assert stayer.wait() == -signal.SIGINT
    assert stayer.status().state == f"stopped before it had measured round {last}"
    assert answer(cli, "export", "model", "--home", stayer.home, "--round", last)["held_out"]


def test_an_evicted_node_measures_the_round_that_it_ended_on(nodes):
    rules = set_flags(SMALL | {"min_members": 3, "drills": True})
    founder = nodes.start("founder", "--no-evaluate", *rules)
    join = ["--join", founder.invite(2)]
    nodes.start("honest", *join, "--no-evaluate")
    cheat = nodes.start("cheat", *join, "--attack", "text")
    assert cheat.wait() == 3
    assert list(cheat.status().held_out) == [0, cheat.status().round]
