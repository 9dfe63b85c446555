"""Today's code opens and resumes the homes that the release makes.

Native digests depend on the machine, so the release itself runs here and gives the expected ones.
"""

import platform
import tomllib

import pytest
from safetensors.torch import load_file
from support.homes import answer
from support.nodes import LOOPBACK, set_flags
from support.release import TODAY
from support.released_swarms import (
    SCALAR,
    SETTINGS,
    Swarm,
    committed_bytes,
    pending_messages,
    recorded_digests,
)
from torch.testing import assert_close

from dgrpo.proto.v1 import swarm_pb2 as pb

pytestmark = pytest.mark.walkthrough

# After the snapshot or anchor of round 3, and just before the next.
STOPPED_AT = 5


def run_swarm(program, folder, rounds):
    flags = ["--nodes", 2, "--device", "cpu", *set_flags(SETTINGS)]
    return program.json("swarm", "--out", folder, "--rounds", rounds, *flags)


def with_every_anchor(run):
    """Return a run of the release in which no anchor was late. It gives one up if a link is not yet back."""
    runs = map(run, range(12))
    return next(swarm for swarm in runs if "did not arrive in time" not in swarm.logs())


@pytest.fixture(scope="module")
def plain(release, tmp_path_factory):
    swarm = Swarm(tmp_path_factory.mktemp("plain"))
    run_swarm(release, swarm.folder, STOPPED_AT)
    return swarm


@pytest.fixture(scope="module")
def anchored(release, tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("only on x86-64 can the environment make one member round differently")
    return with_every_anchor(
        lambda _: Swarm(tmp_path_factory.mktemp("anchored"), SCALAR).found(
            release, {"slack": 0.05}, STOPPED_AT
        )
    )


@pytest.fixture(scope="module")
def killed(release, tmp_path_factory):
    # A contribution then carries a measured speed, so one that is signed again differs from the first.
    return Swarm(tmp_path_factory.mktemp("killed")).found_and_kill(release, {"shares": "speed"}, STOPPED_AT)


@pytest.fixture(params=["plain", "anchored", "killed"])
def homes(request, tmp_path):
    """Two copies of a founder's home: one for the release to read, and one for today's code."""
    swarm = request.getfixturevalue(request.param)
    return [swarm.copy(tmp_path / name).homes[0] for name in ("released", "today")]


def assert_includes(found, released):
    """Assert that JSON has all of the release's fields and values. It may have more fields."""
    if isinstance(released, dict) and released:
        for name, value in released.items():
            assert_includes(found[name], value)
    elif isinstance(released, list):
        for pair in zip(found, released, strict=True):
            assert_includes(*pair)
    else:
        assert found == released


def test_the_release_is_not_todays_code(release, tmp_path):
    def manifest_keys(program, name):
        program.run("init", tmp_path / name)
        return tomllib.loads((tmp_path / name).read_text()).keys()

    assert "arithmetic" in manifest_keys(TODAY, "today.toml") - manifest_keys(release, "released.toml")


def test_status_and_inspect_say_what_the_release_says(cli, release, homes):
    theirs, home = homes
    recorded = recorded_digests(theirs)
    status = answer(cli, "status", "--home", home)
    assert_includes(status, release.json("status", "--home", theirs))
    assert (status["phase"], status["members"]) == ("stopped", 2)

    shown = answer(cli, "inspect", "--home", home, "--round", 3)
    assert_includes(shown, release.json("inspect", "--home", theirs, "--round", 3))
    assert (shown["weights_digest"], len(shown["completions"])) == (recorded[3], 16)
    assert answer(cli, "inspect", "--home", home)["weights_digest"] == recorded[max(recorded)]


def test_export_gives_the_recorded_weights_and_the_releases_tensors(cli, release, homes, tmp_path):
    theirs, home = homes
    flags = ["--device", "cpu", "--round"]
    for at in (1, 3, 4):
        exported = answer(cli, "export", f"round-{at}", "--home", home, *flags, at)
        assert exported["weights_digest"] == recorded_digests(theirs)[at]

    # If round 3 adopted an anchor, both versions give that anchor for round 2.
    expected = release.json("export", "theirs", "--home", theirs, *flags, 2)
    # The release left a round without a figure as it was.
    assert_includes(answer(cli, "export", "ours", "--home", home, "--no-evaluate", *flags, 2), expected)
    tensors = [load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs")]
    assert_close(*tensors, rtol=0, atol=0)


def test_a_fork_starts_from_the_recorded_weights(cli, homes):
    theirs, home = homes
    code, _, errors = cli("fork", "--home", home, "--round", 4, "--into", "fork", "--device", "cpu")
    assert code == 0, errors
    origin = answer(cli, "export", "model", "--home", "fork", "--device", "cpu")
    assert (origin["round"], origin["weights_digest"]) == (0, recorded_digests(theirs)[4])


def test_replay_reaches_the_recorded_weights(cli, homes):
    theirs, home = homes
    last, digest = max(recorded_digests(theirs).items())
    audit = answer(cli, "replay", "--home", home, "--device", "cpu")
    assert (audit["round"], audit["weights_digest"]) == (last, digest)
    assert (audit["vouched_round"], audit["strikes"]) == (last - 1, [])


def test_a_swarm_resumes_to_the_releases_weights(release, plain, tmp_path):
    theirs, ours = plain.copy(tmp_path / "released"), plain.copy(tmp_path / "today")
    expected = run_swarm(release, theirs.folder, 8)
    assert_includes(run_swarm(TODAY, ours.folder, 8), expected)
    founder, joiner = ours.digests()
    assert founder == joiner == theirs.digests()[0]
    assert founder[STOPPED_AT] != founder[8] == expected["nodes"][0]["weights_digest"]


def test_unlike_members_resume_through_the_same_anchors(release, anchored, tmp_path):
    """Two members are both in every quorum, so their keys alone decide whose anchor is adopted when."""
    assert release.json("status", "--home", anchored.homes[0])["anchor_round"] == 3
    ours = anchored.copy(tmp_path / "today").resume(TODAY, 10)
    assert (
        ours.digests()
        == with_every_anchor(
            lambda attempt: anchored.copy(tmp_path / f"released-{attempt}").resume(release, 10)
        ).digests()
    )
    founder, joiner = ours.digests()
    assert founder[10] != joiner[10]
    assert TODAY.json("status", "--home", ours.homes[0])["anchor_round"] == 9


def test_members_killed_while_voting_keep_their_word(release, killed, tmp_path):
    theirs, ours = killed.copy(tmp_path / "released"), killed.copy(tmp_path / "today")
    sent = [each for each in pending_messages(theirs.homes[0]) if each.kind == pb.KIND_CONTRIBUTION]
    (open_round,) = {each.round for each in sent}
    last = open_round + 2
    assert ours.resume(TODAY, last).digests() == theirs.resume(release, last).digests()
    founder, joiner = ours.digests()
    assert founder == joiner and founder[last] != founder[open_round - 1]
    committed = committed_bytes(ours.homes[0], open_round)
    assert [each.signature in committed for each in sent] == [True, True]


@pytest.mark.parametrize("preset", ["smol", "home"])
def test_a_preset_that_has_changed_resumes_the_releases_swarm(release, tmp_path, preset):
    small = {"model.name": "tiny", "task.name": "arithmetic", "task.eval_size": 1, "sampling.max_tokens": 8}
    flags = ["--preset", preset, "--device", "cpu", *set_flags(small)]
    release.json("swarm", "--out", tmp_path, "--nodes", 1, "--rounds", 1, *flags)
    TODAY.json("swarm", "--out", tmp_path, "--nodes", 1, "--rounds", 2, *flags)
    TODAY.run("start", "--home", tmp_path / "node-0", "--listen", LOOPBACK, "--rounds", 3, *flags)
    assert TODAY.json("status", "--home", tmp_path / "node-0")["round"] == 3
