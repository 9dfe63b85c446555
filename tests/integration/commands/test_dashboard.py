"""The dashboard's server, health check, metrics and report. test_dashboard_page.py has the browser."""

import html
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support.nodes import PATIENCE
from support.patches import without_torch
from support.paths import ROOT, STORED_HOME
from support.programs import patched
from support.shown_homes import (
    ME,
    OTHERS,
    ShownHome,
    alarm,
    ask,
    evaluation,
    peer,
    rejection,
    sample,
    stability,
    struck,
    summary,
)

from dgrpo.node.cli.commands import dashboard
from dgrpo.node.daemon.notebook import Notebook
from dgrpo.node.daemon.standing import Standing
from dgrpo.node.dashboard import server, site, timeline
from dgrpo.node.dashboard.charts import charts_of
from dgrpo.node.dashboard.plotting import MAX_POINTS, RoundAxis, Series, chart
from dgrpo.node.errors import InputError
from dgrpo.node.metrics.samples import LATEST_NOTE, RECENT_NOTE, START_NOTE
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.swarm.identity import short

STOPPED = {"running": False, "phase": "stopped", "state": "stopped"}
AWAY = [peer(each, link="no answer") for each in OTHERS]


@pytest.fixture
def shown(tmp_path):
    return ShownHome(tmp_path / "home")


@pytest.fixture(autouse=True)
def no_page_stays_open(monkeypatch):
    monkeypatch.setattr(site, "TURNAROUND_SECONDS", 0.0)


@pytest.fixture
def url(shown):
    with shown.served() as served:
        yield served


def health(url):
    reply = ask(url + "health")
    body = json.loads(reply.text)
    assert reply.status == (200 if body["ok"] else 503)
    return body


def metrics(url):
    families = text_string_to_metric_families(ask(url + "metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def age_status(shown, seconds):
    os.utime(shown.home.status_file, (time.time() - seconds,) * 2)


@pytest.mark.parametrize(
    ("status", "ok", "reason"),
    [
        ({}, True, "sampling round 1"),
        ({"phase": "starting", "state": "starting"}, False, "starting"),
        ({"phase": "catching up", "state": "fetching a snapshot"}, True, "fetching"),
        (
            {
                "phase": "waiting",
                "state": "for 3 more",
                "members": 1,
                "tolerated_absentees": 0,
                "peers": [peer(ME)],
            },
            True,
            "for 3 more",
        ),
        ({"phase": "waiting", "peers": [peer(ME), *map(peer, OTHERS[1:]), AWAY[0]]}, True, "round 1"),
        (
            {"phase": "waiting", "peers": [peer(ME), peer(OTHERS[0]), *AWAY[1:]]},
            False,
            "2 of 4 members answer",
        ),
        ({"phase": "waiting", "member": False, "members": 3, "peers": AWAY}, False, "0 of 3 members answer"),
        ({"alarm": alarm(3)}, True, "sampling"),
    ],
)
def test_health_says_whether_the_node_is_working(shown, url, status, ok, reason):
    shown.write_status(**status)
    body = health(url)
    assert (body["ok"], body["phase"]) == (ok, status.get("phase", "training"))
    assert reason in body["reason"]
    assert metrics(url)["dgrpo_healthy",] == ok


def test_a_node_without_a_status_is_starting(shown, url):
    assert health(url)["phase"] == "starting"
    assert metrics(url) == {("dgrpo_healthy",): 0, ("dgrpo_phase", "starting"): 1}
    assert "<h1>Starting</h1>" in ask(url).text


def test_the_status_of_a_run_killed_in_training_does_not_count(shown):
    shown.write_status()
    age_status(shown, 5)
    with shown.served() as url:
        assert (health(url)["ok"], health(url)["phase"]) == (False, "starting")
        shown.write_status()
        assert health(url)["ok"]


def test_a_stale_or_damaged_status_is_unhealthy(shown):
    shown.write_status()
    with (served := dashboard._bind_server(shown.home, site.Site(shown.home), "0")).running():
        assert health(served.url)["reason"] == "stopped without warning"
        with shown.home.locked():
            os.utime(shown.folder / "lock", (0, 0))
            age_status(shown, 3600)
            assert "<h1>Silent</h1>" in ask(served.url).text
            assert not health(served.url)["ok"]
            assert "has not written its status for 3" in health(served.url)["reason"]
            shown.home.status_file.write_text("{")
            assert not health(served.url)["ok"]
            assert "is damaged" in ask(served.url).text


def test_metrics_carry_the_status(shown, url):
    cheat = peer(OTHERS[0], rejected=12, strikes=[4, 5], link="no answer", latency_ms=None)
    shown.write_status(
        round=5,
        reward=0.25,
        length=21.0,
        held_out={5: evaluation(0.75, text=0.5, dos=None), 0: evaluation(0.5)},
        peers=[peer(ME), cheat, peer(OTHERS[1])],
        evicted={OTHERS[2]: 3},
        evicted_peers=[peer(OTHERS[2], rejected=36, link="evicted")],
        stability=stability(5),
        alarm=alarm(5),
        bytes_sent=1234,
        refused={'a "late"\n} 1\ndgrpo_round 99': 2},
    )
    found, cheat, honest, evicted = metrics(url), *((short(each), each) for each in OTHERS)
    assert found.items() >= {
        (("dgrpo_round",), 5),
        (("dgrpo_members",), 4),
        (("dgrpo_reward",), 0.25),
        (("dgrpo_length",), 21),
        (("dgrpo_held_out_reward",), 0.75),
        (("dgrpo_held_out_attack_success", "text"), 0.5),
        (("dgrpo_stability_j",), 0.05),
        (("dgrpo_alarm",), 1),
        (("dgrpo_bytes_sent_total",), 1234),
        (("dgrpo_peer_rejected_total", *cheat), 12),
        (("dgrpo_peer_rejected_total", *evicted), 36),
        (("dgrpo_peer_strikes", *cheat), 2),
        (("dgrpo_peer_connected", *cheat), 0),
        (("dgrpo_peer_latency_seconds", *honest), 0.012),
        (("dgrpo_messages_refused_total", 'a "late"\n} 1\ndgrpo_round 99'), 2),
    }
    assert not found.keys() & {("dgrpo_drift",), ("dgrpo_held_out_attack_success", "dos")}


def test_the_manual_lists_every_metric(shown, url):
    shown.write_status(
        **dict.fromkeys(("reward", "length", "gradient_norm", "drift", "alarm_round", "halted_at"), 1),
        held_out={0: evaluation(0.5, text=0.0)},
        stability=stability(1),
        refused={"late": 1},
        planned_rounds=9,
        speed={"rounds": 3, "round_seconds": 4, "alone_seconds": None, "speedup": None},
    )
    manual = (ROOT / "docs/dashboard.md").read_text()
    assert [name for name, *_ in metrics(url) if f"`{name.removeprefix('dgrpo_')}`" not in manual] == []


def test_it_only_reads_and_serves_no_file(url):
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert ask(url, method).status == 405
    for path in ("identity.key", "status.json", "../identity.key", "page.html"):
        assert ask(url + path).status == 404
    head, page = ask(url, "HEAD"), ask(url)
    assert (head.status, head.text) == (200, "")
    assert int(head.getheader("Content-Length")) == len(page.text.encode())
    policy = page.getheader("Content-Security-Policy")
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_on_loopback_it_answers_only_to_loopback_names(url):
    for host in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8470"):
        assert ask(url, host=host).status == 200
    for host in ("site.example", "localhost.site.example:8470", "127.0.0.1.site.example", "[", ":80"):
        assert {ask(url + path, host=host).status for path in ("", "health", "metrics")} == {403}


def test_slow_clients_are_cut_and_keep_nobody_out(url, monkeypatch):
    def slow_client():
        client = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE))
        client.sendall(b"GET / HTTP/1.1\r\nX: ")
        return client

    def is_cut(client):
        try:
            return client.recv(1) == b""
        except ConnectionResetError:
            return True

    monkeypatch.setattr(server, "CONNECTION_SECONDS", 10 * PATIENCE)
    with ExitStack() as stack:
        oldest, *_ = [slow_client() for _ in range(server.MAX_CONNECTIONS)]
        assert ask(url + "metrics").status == 200
        slow_client()
        assert is_cut(oldest)
        monkeypatch.setattr(server, "CONNECTION_SECONDS", 0.05)
        assert is_cut(slow_client())


def test_requests_for_a_slow_page_do_not_keep_the_health_check_waiting(shown, url, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(site.Site, "_read_new_rounds", lambda *_: release.wait(10 * PATIENCE))
    shown.write_status()
    try:
        # These outnumber the threads that starlette has for routes.
        for _ in range(50):
            with socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE) as client:
                client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert health(url)["ok"]
    finally:
        release.set()


def test_a_route_that_fails_is_a_500_and_the_others_still_answer(shown, url, monkeypatch):
    monkeypatch.setattr(site, "metrics_text", lambda *_: 1 / 0)
    shown.write_status()
    assert (ask(url + "metrics").status, health(url)["ok"]) == (500, True)


def test_the_port_is_free_after_a_stop_with_a_client_still_connected(shown):
    with socket.socket() as client:
        with shown.served() as url:
            client.connect(("127.0.0.1", urlsplit(url).port))
            client.sendall(b"GET / HTTP/1.1\r\nX: ")
            assert ask(url).status == 200
        with shown.served(url) as again:
            assert (again, ask(again).status) == (url, 200)


def test_nodes_on_one_machine_each_get_a_port(tmp_path, shown, url, monkeypatch):
    monkeypatch.setattr("dgrpo.node.dashboard.address.DEFAULT_PORTS", (urlsplit(url).port, 0))
    second = ShownHome(tmp_path / "second")
    with second.served(None) as other:
        assert other != url and other.startswith("http://127.0.0.1:")
        assert ask(other).status == 200
    assert not second.home.dashboard_file.exists()


def test_a_taken_port_that_the_user_named_is_an_error(cli, tmp_path, url, monkeypatch):
    monkeypatch.setenv("DGRPO_DASHBOARD", urlsplit(url).netloc)
    code, _, errors = cli("start", "--home", tmp_path / "second")
    assert code == 2
    assert f"cannot serve the dashboard on {urlsplit(url).netloc}: Address already in use" in errors


@pytest.mark.parametrize("address", ["0", ":0", "localhost:0", " http://127.0.0.1:0/ "])
def test_addresses_as_people_type_them(shown, address):
    with shown.served(address) as url:
        assert ask(url).status == 200


@pytest.mark.parametrize(
    "address", ["localhost", "on", "127.0.0.1:70000", "a b:1", "::1:80", "a..b:1", "x" * 99 + ":1"]
)
def test_a_bad_address_is_named(shown, address):
    with pytest.raises(InputError, match="is not HOST:PORT"), shown.served(address):
        pass


def test_off_serves_nothing_and_clears_a_killed_nodes_url(shown):
    shown.home.dashboard_file.write_text("http://127.0.0.1:1/\n")
    with dashboard.serving(shown.home, "OFF"):
        assert not shown.home.dashboard_file.exists()


def test_a_long_ledger_is_read_once_and_drawn_small(shown, url, monkeypatch):
    shown.record(summary(at, rejections=[rejection(f"text {at}.")]) for at in range(1, 5001))
    shown.write_status()
    page = ask(url).text
    assert len(page) < 250_000
    assert "Each point is the mean of 25 rounds" in page
    assert re.findall(r"text (\d+)\.", page) == [str(at) for at in range(5000, 4980, -1)]

    read = []
    monkeypatch.setattr(
        timeline, "_figures", lambda each, real=timeline._figures: read.append(each) or real(each)
    )
    shown.record([summary(5001)])
    assert "of 200,040" in ask(url).text
    ask(url)
    assert [each.round for each in read] == [5001]


def test_pruned_rounds_leave_the_page(shown, url):
    shown.record(map(summary, range(1, 11)))
    shown.write_status()
    assert "of 400" in ask(url).text
    with closing(sqlite3.connect(shown.home.ledger_file)) as database, database:
        database.execute("UPDATE pruned SET first_round = 6")
    shown.write_status(first_round=6)
    assert "of 200 since round 6" in ask(url).text


def test_a_damaged_summary_is_named_and_the_rest_still_shows(shown, url, cli):
    shown.record(map(summary, (1, 2, 3)))
    shown.write_status()
    with closing(sqlite3.connect(shown.home.ledger_file)) as database, database:
        database.execute("UPDATE summaries SET json = '{' WHERE round = 3")
    page = ask(url).text
    assert "damaged at round 3" in page and "<polyline" in page
    code, _, errors = cli("report")
    assert code == 1 and "damaged at round 3" in errors
    assert not Path("report.html").exists()


def test_points_are_means_and_the_legend_has_the_last_round():
    values = {at: float(at) for at in range(1, 401)} | {7: None, 9: float("nan")}
    drawn = chart("", "", RoundAxis(0, 400), [Series("a", values)], alarms=[3, 4, 5, 6, 399])
    assert drawn.readings[0] == (0.5, "Rounds 1 to 2", ["1.5"])
    assert [values for _, _, values in drawn.readings[3:5]] == [["8"], ["10"]]
    assert drawn.lines[0].latest == "400"
    assert drawn.lines[0].points[99] == (50, pytest.approx(50, abs=0.2))
    assert drawn.alarms == [(0.5, 1.0), (99.5, 0.5)]


@given(st.dictionaries(st.integers(0, 10**6), st.floats(width=32), min_size=1), st.booleans())
def test_any_figures_fit_their_chart(values, percent):
    drawn = chart("", "", RoundAxis(min(values), max(values)), [Series("a", values)], percent=percent)
    assert 2 <= len(drawn.y_ticks) <= 8
    for line in drawn.lines:
        assert len(line.points) <= MAX_POINTS + 1
        assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in line.points)


def test_only_attacks_that_show_are_drawn(shown):
    shown.record(map(summary, (1, 2, 3)))
    read = timeline.Timeline()
    read.read_new_rounds(shown.home)
    attacks = charts_of(read.rounds, {3: evaluation(0.5, text=0.25, math=0.0, dos=None)}).learning[2]
    assert {line.series.label: line.latest for line in attacks.lines} == {
        "all others": "0.0%",
        "text": "10.0%",
        "text, held-out": "25.0%",
    }


def test_report_leaves_a_stopped_home_as_it_is(cli, tmp_path):
    home = shutil.copytree(STORED_HOME, tmp_path / "stopped")
    before = set(home.iterdir())
    assert cli("report", "--home", home)[0] == 0
    assert set(home.iterdir()) == before


def test_report_replaces_only_its_own(shown, cli, tmp_path):
    shown.write_status(**STOPPED)
    assert cli("report")[0] == 0
    shown.record([summary(1)])
    shown.write_status(**STOPPED)
    assert cli("report")[0] == 0
    assert "Report: Stopped, round 1" in Path("report.html").read_text()

    shown.write_status(**STOPPED, peer_id=OTHERS[0])
    for file, cause in {
        tmp_path / "report.html": "not a report of this node",
        shown.home.ledger_file: "not a report of this node",
        tmp_path: "is a folder",
        tmp_path / "absent/report.html": "there is no folder",
    }.items():
        before = file.is_file() and file.read_bytes()
        code, _, errors = cli("report", file)
        assert code == 2 and cause in errors
        assert before == (file.is_file() and file.read_bytes())


@pytest.mark.parametrize("command", ["report", "dashboard"])
def test_an_unused_home_is_named(cli, tmp_path, command):
    code, _, errors = cli(command)
    assert code == 2 and "no node has run in" in errors
    assert list(tmp_path.iterdir()) == []


def test_dashboard_serves_a_stored_home_without_torch(tmp_path):
    home = shutil.copytree(STORED_HOME, tmp_path / "home")
    command = [*patched(without_torch), "dashboard", "--home", home, "--address", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            assert "<polyline" in ask(url).text
            assert health(url)["phase"] == "stopped"
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_off_loopback_it_needs_the_token_that_start_prints(shown, monkeypatch, capsys, caplog):
    monkeypatch.setattr(server.Server, "on_loopback", False)
    caplog.set_level("INFO")
    with shown.served() as url:
        link = capsys.readouterr().out.split()[-1]
        token = link.removeprefix(f"{url}?token=")
        for path in ("", "metrics"):
            for wrong in ("", "?token=", f"?token={token[:-1]}", "?token=%C3%A9"):
                assert ask(url + path + wrong).status == 401
            assert ask(f"{url}{path}?token={token}").status == 200
            assert ask(url + path, headers={"Authorization": f"Bearer {token}"}).status == 200
        plain, full = health(url), json.loads(ask(f"{url}health?token={token}").text)
        assert plain == full | {"reason": "the reason needs the dashboard's token"} != full
    assert len(token) >= 32 and token not in caplog.text
    assert shown.home.token_file.stat().st_mode & 0o077 == 0
    with shown.served() as url:
        assert ask(f"{url}?token={token}").status == 200
    shown.home.token_file.write_text("")
    with shown.served() as url:
        assert [ask(f"{url}?token={each}").status for each in ("", token)] == [401, 401]


def test_the_summary_has_the_speed_and_the_replicas(shown, url):
    shown.write_status(
        replicas=2, speed={"rounds": 3, "round_seconds": 4, "alone_seconds": 10, "speedup": 2.5}
    )
    page = ask(url).text
    assert all(
        part in page for part in ("<dd>4 s</dd>", "about 2.5 times as fast", "computed by 2 (replicas)")
    )


def words(page):
    """The text of a page's body, as a reader sees it."""
    body = page[page.index("<main") : page.index("</main>")]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_each_ending_has_its_own_banner(shown, url):
    endings = {
        "done Finished": {"stop_round": 0},
        "idle Paused": {"asked_to": "pause"},
        "idle Removed by the founder": {"removed": {ME: 0}},
        "bad Evicted": {"evicted": {ME: 0}, "state": "stopped: it was evicted"},
        "bad Halted": {"halted_at": 0},
        "bad Stopped on an error": {"state": "stopped: the disk is full"},
    }
    for expected, changes in endings.items():
        shown.write_status(**STOPPED | changes)
        page = ask(url).text
        assert " ".join(re.search(r'class="banner (\w+)">\s*<h1>(.*)</h1>', page).groups()) == expected
        assert "tag good" not in page and 'id="live"' not in page
        assert health(url)["phase"] == "stopped"


def test_a_report_of_a_running_node_does_not_look_live(shown, url, cli):
    speed = {"rounds": 3, "round_seconds": 4, "alone_seconds": None, "speedup": None}
    shown.write_status(round=10, state="sampling round 11", planned_rounds=100, speed=speed)
    assert "Training sampling Round 10 of 100 about 6 min left" in words(ask(url).text)
    assert cli("report")[0] == 0
    report = Path("report.html").read_text()
    assert "A saved report from" in words(report) and "Round 10 of 100 90 to go" in words(report)
    assert "banner good" not in report and "tag good" not in report


def test_a_request_that_is_held_gets_the_last_state(shown, monkeypatch):
    monkeypatch.setattr(site, "CLOSING_SECONDS", PATIENCE)
    served = site.Site(shown.home)
    with shown.home.locked(), ThreadPoolExecutor() as pool:
        shown.write_status()
        with (bound := dashboard._bind_server(shown.home, served, "0")).running():
            reply = pool.submit(ask, bound.url, headers={"Prefer": "wait=20"})
            while not (served._held or reply.done()):
                time.sleep(0.01)
            shown.write_status(**STOPPED, planned_rounds=0)
            served.announce_end()
        assert "<h1>Finished</h1>" in reply.result().text and " data-last>" in reply.result().text


def test_the_page_has_answers_amendments_and_every_evaluation(shown, url):
    shown.record([summary(1), summary(2), summary(3, senders={ME: summary(3).senders[ME]})])
    shown.keep_note(RECENT_NOTE, sample(3, ("four", 1.0), ("five", 0.0)))
    shown.keep_note(START_NOTE, sample(0, ("same", 1.0), ("wrong", 0.0), question="held?"))
    shown.keep_note(LATEST_NOTE, sample(3, ("same", 1.0), ("right", 1.0), question="held?"))
    with open_ledger(shown.home.ledger_file) as ledger:
        for at, reward in enumerate((0.25, 0.3, 0.4, 0.75)):
            ledger.record_evaluation(at, evaluation(reward).model_dump_json())
    amendments = [
        {"round": 2, "text": "set grpo.lr = 1e-05"},
        {"round": 3, "text": "remove it"},
        {"round": 4, "text": "stop"},
    ]
    shown.write_status(held_out={3: evaluation(0.75)}, amendments=amendments, removed={OTHERS[0]: 2})
    page = ask(url).text
    said = words(page)
    assert "2 + 2? Best reward 1 four Worst reward 0 five" in said
    assert "held? At the start reward 0 wrong Now, after round 3 reward 1 right 1 more" in said
    assert "Held-out reward 0.75 ▲ 0.5 from 0.25 at the start" in said
    assert len(re.search(r'class="trend".*?points="(.*?)"', page, re.DOTALL)[1].split()) == 4
    assert "round 3 Amendment: stop" in said and "round 1 Amendment: set grpo.lr = 1e-05" in said
    assert "was removed by the founder" in said and "remove it" not in said
    assert (
        f"{short(OTHERS[0])} was removed by the founder" in said and said.count("left, or was dropped") == 2
    )
    assert page.count('<line class="amendment"') == 2 * page.count("<figure")


@pytest.mark.parametrize("has_notes", [True, False])
def test_evidence_outlives_later_rejections_and_with_notes_its_rounds(shown, url, has_notes):
    rounds = [struck(1), struck(2, rejections=[])]
    rounds += [
        summary(at, rejections=[rejection("judged", sender=OTHERS[1], check="judge")]) for at in range(3, 30)
    ]
    shown.record(rounds)
    if has_notes:
        with open_ledger(shown.home.ledger_file) as ledger:
            notebook = Notebook(ledger, standing := Standing(ME))
            for each in rounds:
                standing.count(each)
                notebook.note_strikes(each)
            with ledger._database as database:
                database.execute("DELETE FROM summaries WHERE round < 10")
            Notebook(ledger, restarted := Standing(ME))
        assert restarted.strike_records[OTHERS[0]].tally.rejected == 20
    shown.write_status(evicted={OTHERS[0]: 2, OTHERS[2]: 1})
    evidence, _, others = (
        words(ask(url).text).partition("Evicted for cheating")[2].partition("Rejected completions")
    )
    assert "signed twice round 2 It signed two different messages" in evidence
    assert "The text is not what the model writes" in evidence and "lie 1" in evidence
    assert f"{short(OTHERS[2])} round 1 This node does not have the rounds" in evidence
    assert "refused by the judge" in others and "lie 1" not in others
