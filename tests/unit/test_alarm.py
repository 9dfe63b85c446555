"""The alarm on J, and the halt that members agree on."""

from dataclasses import replace

import pytest
from scipy.stats import pearsonr
from support.chains import KEYS, context_of, founded, member_keys, signed

from dgrpo.node.metrics.alarm import AlarmWatch
from dgrpo.node.metrics.measures import RoundSummary, Stability, Tally
from dgrpo.node.protocol.chain.halting import last_good_round
from dgrpo.node.protocol.consensus.blocks import make_block
from dgrpo.node.protocol.event_log import EventLog
from dgrpo.node.protocol.messages.bodies import Report, encode_report
from dgrpo.node.protocol.messages.signed import Height, Kind
from dgrpo.node.protocol.messages.wire import Refused, digest_of
from dgrpo.node.store import metrics_file
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.node.swarm.records import Verdict


def watch_after(by_sender, rounds=None, sizes=None, **settings):
    """Given each sender's J in each round. Also the alarms. `sizes` are of amended batches, by round."""
    watch = AlarmWatch(
        Manifest().changed({"alarm.window": 10, "drills": True, "probe.delta": 2.0} | settings)
    )
    counts = {"groups_with_signal": 1, "steps": 1, "skipped_steps": 0, "loss": 0, "gradient_norm": 0}
    alarms = []

    def stability(j):
        return Stability(tokens=size or 100, j=j, clipped=0, entropy=0, logit_gradient_norm=0)

    for at, *js in zip(rounds or range(1, len(by_sender[0]) + 1), *by_sender, strict=True):
        size = (sizes or {}).get(at)
        own = {str(number): stability(j) for number, j in enumerate(js)}
        summary = RoundSummary(round=at, weights_digest="", senders=dict.fromkeys(own, Tally()), **counts)
        summary.stability, summary.sender_stability = stability(sum(js)), own
        summary.amended_size = size
        summary.alarm = watch.after(summary)
        alarms.append(summary.alarm)
    return watch, alarms


def watched(js, rounds=None, **settings):
    return watch_after([js], rounds, **settings)[1]


def test_it_takes_a_whole_window_of_rising_j_and_says_what_it_saw_once(caplog):
    js = [at + 2 * (-1) ** at for at in range(12)]
    alarms = watched(js)
    assert [each.round for each in alarms if each] == [10, 11, 12]
    assert alarms[11].correlation == pytest.approx(pearsonr(range(10), js[2:]).statistic)
    assert "J rose from 0.5 to 8.5 over rounds 1 to 10" in alarms[9].message
    assert "try probe.delta = 1" in alarms[9].message and len(caplog.records) == 1


def test_a_resized_batch_neither_raises_it_nor_hides_a_rise():
    larger, smaller = (dict.fromkeys(range(6, 11), size) for size in (400, 25))
    assert not any(watched([3] * 5 + [12] * 5, sizes=larger))
    assert watched([*range(1, 6), *(each / 4 for each in range(6, 11))], sizes=smaller)[-1]


def test_it_is_silent_on_a_flat_or_falling_j_after_a_gap_and_when_off():
    assert not any([*watched([0] * 20), *watched([3, -3] * 10), *watched(range(20, 0, -1))])
    assert not any(watched(range(18), [*range(1, 10), *range(51, 60)]))
    assert not any(watched(range(20), **{"alarm.action": "off"}))


def test_a_trend_that_is_tiny_beside_the_batch_raises_nothing():
    assert not any(watched([at / 200 for at in range(20)]))
    assert any(watched([at / 50 for at in range(20)]))


@pytest.mark.parametrize(
    ("members", "bent", "halts"),
    [(1, 1, True), (2, 1, False), (4, 1, False), (4, 2, True), (7, 2, False), (7, 7, True)],
)
def test_liars_that_bend_their_own_j_get_a_warning_and_no_halt(members, bent, halts):
    by_sender = [range(10)] * bent + [[0.1, -0.1] * 5] * (members - bent)
    watch, alarms = watch_after(by_sender, slack=0.05, **{"alarm.action": "halt"})
    assert alarms[-1] and watch.calls_halt == halts


@pytest.mark.parametrize("shares", [(1, 1, 1, 1), (2, 1, 1, 0), (4, 0, 0, 0)])
def test_without_slack_the_halt_does_not_depend_on_who_sampled(shares):
    by_sender = [[share * at for at in range(10)] for share in shares]
    assert watch_after(by_sender, **{"alarm.action": "halt"})[0].calls_halt


def after_calls(chain, callers):
    reports = [
        signed(chain, key, Kind.REPORT, encode_report(Report({}, b"", b"", halt=at < callers)))
        for at, key in enumerate(member_keys(chain))
    ]
    return chain.after(make_block(chain.parent, reports=reports))


@pytest.mark.parametrize(("members", "needed"), [(1, 1), (2, 2), (3, 2), (4, 2), (7, 3)])
def test_neither_one_member_nor_all_the_liars_can_force_a_halt(members, needed):
    chain = replace(founded(members, **{"alarm.action": "halt"}), height=Height(95))
    assert after_calls(chain, needed - 1).halted_at is None
    halted = after_calls(chain, needed)
    assert halted.halted_at == 50
    with pytest.raises(Refused, match="has halted"):
        after_calls(halted, 0)
    assert after_calls(founded(members), members).halted_at is None


def test_a_halting_block_strikes_nobody_and_is_announced_without_error():
    chain = founded(4, **{"alarm.action": "halt"})
    refused = {KEYS[3].peer_id: Verdict(digest_of(b"work"), "shape")}
    body = encode_report(Report(refused, b"", b"", halt=True))
    block = make_block(chain.parent, reports=[signed(chain, key, Kind.REPORT, body) for key in KEYS[:3]])
    EventLog(context := context_of(KEYS[0])).announce(chain, block, chain.after(block), b"")
    assert chain.result(block).strikes and not chain.after(block).roster.strikes and not context.end_step()


def test_the_last_good_round_is_one_of_the_two_snapshots_that_are_kept():
    manifest = Manifest().changed({"alarm.window": 50})
    for alarm_round in range(50, 300):
        newest = alarm_round // 50 * 50
        assert newest - 50 <= last_good_round(manifest, alarm_round) <= alarm_round - 50


def test_the_metrics_file_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_file, "MAX_BYTES", 100)
    for round_number in range(30):
        metrics_file.append_metrics(tmp_path / "metrics.jsonl", {"round": round_number})
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 230
    assert '"round": 29' in "".join(each.read_text() for each in tmp_path.iterdir())
