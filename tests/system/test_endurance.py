"""Real nodes under a flood, and over thousands of rounds."""

import itertools

import pytest
from support import patches
from support.flooding import as_fourth_member, three_of_four
from support.nodes import SMALL, agreed_digests, run, set_flags, train_together
from support.rogue import until

from dgrpo.node.store.retention import HOLD_TIMES

pytestmark = pytest.mark.faults


@pytest.mark.parametrize("rounds", [6, pytest.param(60, marks=pytest.mark.long)])
async def test_a_flooding_member_is_slowed_and_the_others_go_on_in_bounded_memory(nodes, tmp_path, rounds):
    swarm, invite = three_of_four(nodes)

    async def scenario(rogue, flood):
        before, peaks = swarm[1].usage()[0], []

        def watching_memory(condition):
            return until(
                swarm[1], lambda now: peaks.append(swarm[1].usage()[0]) or condition(now), 40 * rounds
            )

        async with flood():
            start = (await watching_memory(lambda now: "altered" in now.refused)).round
            status = await watching_memory(lambda now: now.round > start + rounds)
        assert max(peaks) < before + 200
        for peer in status.peers:
            flooder = peer.peer_id == rogue.key.peer_id
            assert (peer.delayed_seconds > 1) == flooder == ("altered" in peer.refused)
            assert flooder or peer.me or peer.link == "connected"

    await as_fourth_member(tmp_path / "rogue", invite, swarm, scenario)
    assert len(agreed_digests(swarm)) > rounds


@pytest.mark.long
def test_memory_descriptors_and_disk_stay_flat_over_2000_rounds_of_churn(nodes):
    flags = ["--no-evaluate", "--keep-rounds", "100"]
    rules = set_flags(SMALL | {"min_members": 3, "grace": 2.0})
    founder = nodes.start("founder", *flags, *rules, patch=patches.small_caps)
    join = ["--join", founder.invite(uses=2), *flags]
    swarm, samples = [founder, *(nodes.start(name, *join) for name in ("second", "third"))], []
    for visit in itertools.count():
        visitor = nodes.start(f"visitor-{visit}", "--join", founder.invite(), *flags)
        reached = train_together([*swarm, visitor], rounds=40)
        disk = sum(path.stat().st_size for path in founder.home.rglob("*.*") if path.exists()) / 1e6
        samples.append((reached, *founder.usage(), disk))
        visitor.kill() if visit % 2 else run("pause", "--home", visitor.home)
        founder.until(lambda status: status.members == 3)
        if reached >= 2000:
            break
    print(*samples, sep="\n")
    # Rounds are held for the visitors that have gone, up to a cap.
    held = HOLD_TIMES * 100
    _, megabytes, descriptors, disk = next(each for each in samples if each[0] >= held + 200)
    assert samples[-1][1] < 1.05 * megabytes
    assert samples[-1][2] <= descriptors + 8
    assert samples[-1][3] < disk + 7
    assert min(agreed_digests(swarm)) > 2000 - held - 100
