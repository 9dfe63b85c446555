"""`status`, `peers` and the log."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from rich.console import Console
from support.chains import KEYS
from support.nodes import COMMAND, PATIENCE, run
from support.paths import STORED_HOME
from support.programs import program
from support.terminal import ESCAPED, HOSTILE, on_terminal, without_colour

from dgrpo.node.cli.views.progress import Progress
from dgrpo.node.cli.views.status import headline
from dgrpo.node.daemon.status import Status
from dgrpo.node.metrics.measures import RoundSummary, figures_of
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.store.local import Reach
from dgrpo.node.swarm.identity import Key, short

BUCKET = {"up_to": 0.1, "tokens": 7, "rho_mean": 0.93, "rho_std": 0.2}
STABILITY = {"tokens": 90, "j": -0.25, "clipped": 0.125, "entropy": 0.5, "logit_gradient_norm": 0.031}
RHO = {"rho_mean": 0.99, "rho_std": 0.04, "discrepancy": 0.02, "rho_buckets": [BUCKET]}
ALARM = {"round": 9, "correlation": -0.9, "message": "J keeps falling"}
ME, OTHER = (peer["peer_id"] for peer in json.loads((STORED_HOME / "status.json").read_text())["peers"])


@pytest.fixture
def home(tmp_path):
    """Where the `cli` fixture looks: a stopped node's, after round 2."""
    return Home(shutil.copytree(STORED_HOME, tmp_path / "home"))


def rewrite(home, other=None, **changes):
    now = json.loads(home.status_file.read_text()) | changes
    now["peers"][1] |= other or {}
    with replacing(home.status_file, durable=False) as draft:
        draft.write_text(json.dumps(now))
    return now


@pytest.mark.parametrize(
    ("members", "alone", "said"),
    [
        (
            4,
            30,
            "12 s a round; about 2.5 times as fast as this machine alone, which would take an estimated 30 s",
        ),
        (4, 12.1, "no faster than this machine alone"),
        (4, 6, "slower than this machine alone, which would take an estimated 6 s"),
        (4, None, "12 s a round; the speed-up is unknown"),
        (1, None, "12 s a round; this node trains alone"),
    ],
)
def test_status_compares_the_swarm_with_this_machine_alone(cli, home, members, alone, said):
    speed = {"rounds": 5, "round_seconds": 12, "alone_seconds": alone, "speedup": alone and alone / 12}
    speed["phases"] = {"sampling": 12}
    rewrite(home, members=members, speed=speed)
    assert said in cli("status")[1]
    assert json.loads(cli("status", "--json")[1])["speed"] == speed


@pytest.mark.parametrize(
    ("replicas", "liars", "said"),
    [
        (2, 1, "each piece of the update is computed by 2 (replicas); up to 1 may lie"),
        (1, 0, "computed by 1 (replicas); no liar is tolerated;"),
        (4, 1, "each computes the whole update; up to 1 may lie"),
    ],
)
def test_status_says_what_replicas_withstands(cli, home, replicas, liars, said):
    rewrite(home, members=4, replicas=replicas, tolerated_liars=liars)
    assert said in cli("status")[1]


def test_a_name_comes_from_the_id_alone_and_never_changes():
    assert short(ME) == "hardy-seal-v4Mf"
    names = [short(Key(index.to_bytes(32)).peer_id) for index in range(500)]
    assert len(set(names)) == 500 and len({name[:-5] for name in names}) > 450
    assert all(re.fullmatch(r"[a-z]{3,5}-[a-z]{3,5}-\w{4}", name) for name in names)


def test_a_name_in_the_file_is_not_believed(cli, home):
    rewrite(home, {"name": "the-founder"})
    assert [each["name"] for each in json.loads(cli("peers", "--json")[1])["peers"]] == [
        short(ME),
        short(OTHER),
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"phase": "training", "state": "round 3 is waiting for reports"},
            "training: round 2, among 2 members",
        ),
        (
            {"phase": "training", "members": 1, "alarm": ALARM, "planned_rounds": 9, "stop_round": 7},
            "training: round 2 of 7, alone; the alarm is raised",
        ),
        (
            {"phase": "catching up", "swarm_round": 40},
            "catching up: round 2 is applied, and the swarm is in round 40",
        ),
        (
            {"phase": "waiting", "state": "round 3 is waiting for reports from X", "waited_seconds": 12.2},
            "waiting for reports from X; 12 s so far",
        ),
        ({"phase": "waiting", "state": "fetching the anchor"}, "waiting: fetching the anchor"),
        ({"phase": "starting", "state": "measuring"}, "starting: measuring"),
        (
            {"phase": "stopped", "state": "stopped: the disk is full"},
            "stopped after round 2: the disk is full",
        ),
        ({"phase": "stopped", "planned_rounds": 2}, "finished: round 2 of 2; all its rounds are done"),
        ({"phase": "stopped", "planned_rounds": 5, "stop_round": 2}, "finished: round 2 of 2; the founder"),
        (
            {"phase": "stopped", "planned_rounds": 2, "state": "stopped: no disk"},
            "stopped after round 2 of 2: no",
        ),
        ({"phase": "stopping", "planned_rounds": 2, "state": "measuring"}, "finishing: measuring"),
        ({"phase": "stopping", "state": "measuring"}, "stopping: measuring"),
        ({"phase": "stopping", "evicted": {ME: 2}}, "evicted in round 2"),
        ({"phase": "stopped", "planned_rounds": 5, "asked_to": "pause"}, "paused after round 2 of 5"),
        ({"phase": "stopped", "asked_to": "leave"}, "left after round 2"),
        (
            {"phase": "stopped", "removed": {ME: 2}, "state": "stopped: out"},
            "removed by the founder after round 2",
        ),
        ({"phase": "training", "age_seconds": 12}, "silent: no word for 12 s"),
        ({"phase": "stopped", "evicted": {ME: 2}}, "evicted in round 2 for cheating"),
        ({"phase": "stopped", "halted_at": 1}, "halted by the members' agreement; round 1 was the last good"),
    ],
)
def test_the_first_line_answers(changes, expected):
    now = Status.model_validate(json.loads((STORED_HOME / "status.json").read_text()) | changes)
    now.peers[1].link = "connected"
    assert headline(now).startswith(expected)


def test_the_lock_outranks_the_file(cli, home):
    def first_line():
        return cli("status")[1].splitlines()[0]

    home.dashboard_file.write_text("http://127.0.0.1:1234/\n")
    assert first_line() == "stopped after round 2"
    with home.locked():
        assert first_line().startswith("starting: loading")
        # The node has written its last status, and has yet to let go of the lock.
        rewrite(home, planned_rounds=2)
        assert first_line().startswith("finished: round 2 of 2")
        rewrite(home, planned_rounds=None)
        rewrite(home, running=True, phase="training")
        os.utime(home.status_file, (2**32, 2**32))
        assert first_line().startswith("training")
        assert "dashboard  http://127.0.0.1:1234/\n" in cli("status")[1]
        os.utime(home.status_file, (1, 1))
        assert first_line().startswith("starting: loading")
        os.utime(home.folder / "lock", (0, 0))
        assert first_line().startswith("silent: no word for") and "is suspended, or is frozen" in first_line()
    assert first_line() == "stopped without warning after round 2"
    now = json.loads(cli("status", "--json")[1])
    assert (now["phase"], now["running"], now["dashboard"]) == ("stopped", False, None)
    assert now["condition"] == "crashed"


def test_homes_with_no_status(cli, tmp_path):
    home = Home(tmp_path / "home")
    with home.locked():
        code, out, _ = cli("status")
        assert code == 2 and out.startswith("starting: ")
        assert json.loads(cli("peers", "--json")[1])["phase"] == "starting"
        home.ensure_key(KEYS[0])
        home.remember(reach=Reach(offer_relay=True))
        code, out, _ = cli("status")
        assert code == 0 and out.startswith("relaying: ") and KEYS[0].peer_id in out
    assert cli("peers")[1].startswith("stopped: ")
    assert "a relay's home" in cli("invite")[2] and "a relay's home" in cli("inspect")[2]


def test_status_calls_no_round_past_a_halt_the_best(cli, home):
    evaluation = {"length": 1, "asr": {}, "eligible": {}, "completions": 1}
    held_out = {at: evaluation | {"reward": reward} for at, reward in {0: 0.5, 10: 0.6, 20: 0.9}.items()}
    rewrite(home, held_out=held_out, halted_at=10)
    assert "0.600 at round 10 (best), 0.900 at round 20\n" in cli("status")[1]


def test_status_shows_the_monitors_and_only_three_evaluations(cli, home):
    rewards = {0: 0.5, 10: 0.6, 20: 0.9, 30: 0.9, 100: 0.7}
    evaluation = {"length": 1, "asr": {}, "eligible": {}, "completions": 1}
    held_out = {at: evaluation | {"reward": reward} for at, reward in rewards.items()}
    rewrite(home, held_out=held_out, stability=STABILITY | RHO, gradient_norm=1.5, alarm=ALARM, alarm_round=8)
    out = cli("status")[1]
    assert "held-out   0.500 at round 0, 0.900 at round 30 (best), 0.700 at round 100\n" in out
    assert "J -0.25, clipped 12.5%, entropy 0.500, gradient norm 1.5\n" in out
    assert (
        "0.9900 (sd 0.0400) over 90 tokens" in out
        and "0.9300 (sd 0.2000) over 7 of probability up to 0.1" in out
    )
    assert "first raised in round 8: J keeps falling" in out


def test_peers_fit_80_columns_and_keep_the_evicted(home):
    cheat = KEYS[1].peer_id
    other = {"link": "no answer at " + "/ip4/192.0.2.1/tcp/4001, " * 4, "stability": STABILITY | RHO}
    row = rewrite(home, other)["peers"][1] | {"peer_id": cheat, "link": "evicted", "stability": None}
    row |= {"accepted_shares": 1234, "rejected_shares": 3, "rejected": 6, "reasons": {"seed": 4, "shape": 2}}
    rewrite(home, running=True, evicted={cheat: 2}, evicted_peers=[row | {"strikes": [1, 2]}])
    os.utime(home.status_file, (2**32, 2**32))
    with home.locked():
        shown = without_colour(on_terminal("peers", "--home", home.folder)[1])
    rows = [line.split() for line in shown.splitlines()]
    assert max(map(len, shown.splitlines())) <= 80
    assert [short(OTHER), "down", "69", "-", "-", "0.250", "28.6", "0"] in rows
    assert [short(cheat), "evicted", "69", "-", "3", "of", "1237", "0.250", "28.6", "2"] in rows
    assert [short(OTHER), "90", "-0.25", "12.5%", "0.500", "0.031", "0.990", "0.040"] in rows
    assert "6 of 8 completions rejected (4 seed, 2 shape); struck in rounds 1, 2" in " ".join(shown.split())


def test_status_and_peers_give_the_pace_the_amendments_and_a_silent_peer(cli, home):
    speed = {"rounds": 5, "round_seconds": 12, "alone_seconds": None, "speedup": None}
    delay = {"peer_id": OTHER, "seconds": 30, "fraction": 0.5, "late_rounds": 1}
    changes = {
        "speed": speed | {"phases": {"other": 9, "sampling": 3}},
        "work": {"rounds": 5, "sampled": {ME: 0.75, OTHER: 0.25}, "computed": {}, "slowed_by": [delay]},
        "amendments": [{"round": 2, "text": "set grpo.lr = 1e-05"}, {"round": 3, "text": HOSTILE}],
        "removed": {KEYS[1].peer_id: 1},
    }
    with home.locked():
        silent = {"link": "silent", "silent_seconds": 6}
        rewrite(home, silent, running=True, phase="training", stop_round=502, **changes)
        os.utime(home.status_file, (2**32, 2**32))
        shown, listed = (" ".join(cli(command)[1].split()) for command in ("status", "peers"))
        assert json.loads(cli("status", "--json")[1])["seconds_left"] == 6000
        rewrite(home, phase="waiting", state="round 3 is waiting for reports")
        assert cli("status")[1].startswith("waiting for reports; no quorum\n")
    cost = "kept this node waiting for 30 s, 50% of its time, and was too late for 1 of the last 5 rounds"
    assert "time left about 1 h 40 min time 25% sampling, 75% waiting and network" in shown
    assert f"slowed by {short(OTHER)} {cost}" in shown
    assert f"amended after round 1: set grpo.lr = 1e-05 after round 2: {' '.join(ESCAPED.split())}" in shown
    assert f"{short(OTHER)} silent 69 25%" in listed and f"silent for 6 s; {cost}" in listed
    assert f"{short(KEYS[1].peer_id)} removed by the founder after round 1" in listed


@pytest.mark.parametrize("command", ["status", "peers"])
def test_a_peers_words_stay_text(cli, home, command):
    state = f"waiting for {HOSTILE}"
    rewrite(home, {"link": HOSTILE}, running=True, phase="waiting", state=state, addresses=[HOSTILE])
    os.utime(home.status_file, (2**32, 2**32))
    with home.locked():
        piped, as_json = cli(command)[1], cli(command, "--json")[1]
        shown = without_colour(on_terminal(command, "--home", home.folder, columns=200)[1])
    for out in piped, shown:
        assert out.count(ESCAPED) == 2 and out.replace("\n", "").isprintable()
    assert as_json.isascii() and as_json.strip().isprintable() and json.dumps(HOSTILE) in as_json


def test_the_live_view_keeps_text_as_text():
    progress, console = Progress(3, live=True), Console(width=200)
    progress.round(1, 0.5, 9.0, HOSTILE)
    progress.show_states({HOSTILE: HOSTILE})
    with console.capture() as shown:
        console.print(progress)
    assert shown.get().count(ESCAPED) == 3


@pytest.mark.parametrize("flags", [["status"], ["peers", "--json"]])
def test_watch_repeats_in_a_pipe_until_ctrl_c(home, flags):
    command = [COMMAND, *flags, "--watch", "--home", home.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        rounds = []
        for line in process.stdout:
            if "--json" in flags or line.startswith("stopped"):
                rounds.append(json.loads(line)["round"] if "--json" in flags else int(line.split()[-1]))
                rewrite(home, round=3)
            if 3 in rounds:
                break
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors, rounds[0], rounds[-1]) == (0, "", 2, 3)


def test_watch_redraws_on_a_terminal_and_gives_the_cursor_back(home):
    code, shown = on_terminal(
        "status", "--watch", "--home", home.folder, until=lambda seen: seen.count("whole") > 1
    )
    assert code == 0 and "\x1b[1A" in shown and shown.endswith("\x1b[?25h") and "Traceback" not in shown


@pytest.mark.parametrize("command", ["--help", "status", "peers", "inspect"])
def test_no_heavy_library_is_imported(home, command):
    done = run(command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "DGRPO_HOME": str(home.folder)})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    heavy = {
        "torch",
        "transformers",
        "datasets",
        "matplotlib",
        "hivemind",
        "grpc",
        "numpy",
        "pandas",
        "pyarrow",
    }
    assert not imported & heavy


@pytest.mark.parametrize("command", ["status", "peers", "inspect"])
def test_a_read_only_home_is_read_and_left_as_it_is(home, command):
    # Root writes anywhere, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if prefix and not (shutil.which("setpriv") and subprocess.run([*prefix, "true"]).returncode == 0):
        pytest.skip("as root, this needs setpriv")
    (home.folder / "lock").touch()
    for path in (*home.folder.iterdir(), home.folder):
        path.chmod(0o500)
    assert subprocess.run([*prefix, "touch", home.folder / "lock2"], capture_output=True).returncode
    done = subprocess.run([*prefix, COMMAND, command, "--home", home.folder], capture_output=True, text=True)
    home.folder.chmod(0o700)
    assert done.returncode == 0 and "round 2" in done.stdout.splitlines()[0], done.stderr


def logged(log_format, **figures):
    environment = os.environ | {"DGRPO_LOG_FORMAT": log_format}
    command = program("sample_log", json.dumps(figures), HOSTILE)
    return subprocess.run(command, env=environment, capture_output=True, text=True).stderr


def test_a_json_log_has_nothing_but_objects():
    log = logged(" JSON", loss=float("nan"))
    assert log.isascii() and log.replace("\n", "").isprintable()
    first, refusal, lost, old, error = map(json.loads, log.splitlines())
    figures = {"event": "round", "round": 1, "reward": 0.5, "length": None, "loss": None, "level": "info"}
    assert figures.items() <= first.items() and first["time"].endswith("+00:00")
    assert (refusal["level"], refusal["message"]) == ("warning", f"refused {HOSTILE}")
    assert "ValueError: why" in lost["traceback"] and "old" in old["message"]
    assert (error["level"], error["message"], error["exit_status"]) == ("error", HOSTILE, 2)


def test_a_rounds_line_carries_its_figures(home):
    with open_ledger(home.ledger_file) as ledger:
        (summary,) = map(RoundSummary.model_validate_json, ledger.summaries(after=1))
    line = json.loads(logged("json", **figures_of(summary)).splitlines()[0])
    assert (line["members"], line["completions"], line["rejected"]) == (2, 8, 0)
    assert (line["weights_digest"], line["gradient_norm"]) == (summary.weights_digest, summary.gradient_norm)


def test_a_plain_log_escapes_and_another_format_is_refused():
    log = logged("")
    assert f" warning: refused {ESCAPED}\n" in log and log.endswith(f"\nerror: {ESCAPED}\n")
    assert "DGRPO_LOG_FORMAT is 'xml'; it may be text or json" in logged("xml")
