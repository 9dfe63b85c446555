"""Pages that stay open in Chromium while one real swarm goes through a drill, faults and its finish."""

import re
import signal
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from support.browsers import NEEDS_CHROMIUM, opened_browser, opened_page, screenshots
from support.nodes import SMALL, run, run_json, set_flags
from support.shown_homes import ask

pytestmark = [pytest.mark.walkthrough, NEEDS_CHROMIUM]

# No round goes on without a frozen member, and the ledger is pruned soon after the eviction.
SETTINGS = SMALL | {"min_members": 4, "drills": True, "grace": 600, "snapshot_every": 2}
KEEP = ("--keep-rounds", 2)


@pytest.fixture
def open_page():
    with ExitStack() as stack:
        browser = stack.enter_context(opened_browser())

        def opened(node):
            node.until(lambda _: True)
            page = stack.enter_context(opened_page(browser))
            page.goto((node.home / "dashboard.url").read_text().strip())
            return page

        yield opened


def first_line(node):
    return run("status", "--home", node.home).stdout.splitlines()[0]


def test_open_pages_follow_an_eviction_a_freeze_a_lost_quorum_a_restart_and_the_finish(nodes, open_page):
    anywhere = ("--dashboard", "127.0.0.1:0")
    founder = nodes.start("founder", *set_flags(SETTINGS), *KEEP, *anywhere)
    join = ("--join", founder.invite(uses=3), "--no-evaluate")
    cheat = nodes.start("cheat", *join, "--attack", "text", *anywhere)
    page, cheats_page = open_page(founder), open_page(cheat)
    expect(page.locator("#health")).to_contain_text("more to join")
    frozen, other = (nodes.start(name, *join, "--dashboard", "off") for name in ("frozen", "other"))

    # An eviction, as the cheat and as a member see it.
    assert cheat.wait() == 3
    expect(cheats_page.locator("h1")).to_have_text("Evicted")
    screenshots(cheats_page, "evicted")
    assert first_line(cheat).startswith("evicted in round")
    name, evicted_in = cheat.status().name, max(cheat.status().evicted.values())
    expect(page.locator("tbody tr", has_text=name)).to_contain_text(f"evicted in round {evicted_in}")
    expect(page.locator("#evidence mark").first).to_be_visible()
    expect(page.locator("#recent .answer").first).to_contain_text("reward")
    expect(page.locator("#progress")).to_contain_text("At the start")
    founder.until(lambda status: status.first_round > evicted_in)
    screenshots(page, "training")

    # A frozen peer. Of three members two are a quorum, so the node only waits for it.
    row = page.locator("tbody tr", has_text=frozen.status().name)
    expect(row.locator(".tag.good")).to_have_text("connected")
    frozen.process.send_signal(signal.SIGSTOP)
    expect(row.locator(".tag.slow")).to_contain_text("silent for")
    expect(page.locator("#members")).to_contain_text("1 not answering")
    expect(page.locator("h1")).to_have_text("Waiting")
    screenshots(page, "frozen")
    links = {peer["name"]: peer["link"] for peer in run_json("peers", "--home", founder.home)["peers"]}
    assert links[frozen.status().name] == "silent"

    # A lost quorum.
    other.process.send_signal(signal.SIGSTOP)
    expect(page.locator("h1")).to_have_text("No quorum")
    expect(page.locator("#health")).to_contain_text("1 of 3 members answer, and 2 must")
    assert first_line(founder).endswith("no quorum") and ask(page.url + "health").status == 503
    screenshots(page, "no-quorum")
    for each in frozen, other:
        each.process.send_signal(signal.SIGCONT)
    expect(page.locator("h1")).to_have_text("Training")
    expect(page.locator("#slowing")).to_contain_text(f"{frozen.status().name} kept this node waiting")

    # The page's own node freezes, and comes back.
    founder.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#lost")).to_be_visible()
    founder.until(lambda status: status.condition == "silent")
    founder.process.send_signal(signal.SIGCONT)
    expect(page.locator("#lost")).to_be_hidden()

    # A crash, and a restart with a last round.
    founder.kill()
    expect(page.locator("#lost")).to_be_visible()
    expect(page.locator("#health")).to_be_hidden()
    screenshots(page, "crashed")
    assert first_line(founder).startswith("stopped without warning")
    last = founder.status().round + 15
    founder = nodes.start("founder", "--rounds", last, "--dashboard", urlsplit(page.url).netloc)
    expect(page.locator("#round")).to_contain_text(f"of {last}")
    expect(page.locator("#lost")).to_be_hidden()

    # The finish. The page has it although the node's server is gone.
    founder.finish()
    expect(page.locator("h1")).to_have_text("Finished")
    for _ in range(2):
        page.wait_for_event("requestfailed")
    expect(page.locator("#round")).to_contain_text(f"{last} of {last}")
    expect(page.locator("h1")).to_be_visible()
    expect(page.locator("#live")).to_be_hidden()
    expect(page.locator("#lost")).to_be_hidden()
    expect(page.locator("#progress")).to_contain_text(f"Now, after round {last}")
    expect(page.locator("tbody tr", has_text="this node")).to_contain_text("%")
    assert first_line(founder).startswith(f"finished: round {last} of {last}")
    screenshots(page, "finished")
    expect(cheats_page.locator("h1")).to_have_text("Evicted")
    expect(cheats_page.locator("#lost")).to_be_hidden()

    # The evidence has outlived its rounds and the restart.
    report = founder.home.with_suffix(".html")
    assert run("report", report, "--home", founder.home).returncode == 0
    page.goto(report.as_uri())
    expect(page.locator("#saved")).to_be_visible()
    expect(page.locator("#evidence article")).to_have_count(3)
    expect(page.locator("#evidence mark").first).to_be_visible()
    screenshots(page, "report")
    (kept,) = run_json("peers", "--home", founder.home)["evicted_peers"]
    assert kept["rejected"] > 0 and list(kept["struck_for"].values()) == ["seed"] * 3
    assert re.search(r"seed +the text is not what the model", run("peers", "--home", founder.home).stdout)
