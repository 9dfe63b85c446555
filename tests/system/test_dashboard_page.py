"""The dashboard and the report in Chromium."""

import json

import pytest
from playwright.sync_api import expect
from support.browsers import NEEDS_CHROMIUM, opened_browser, opened_page
from support.nodes import SMALL, set_flags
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
    summary,
)

from dgrpo.node.daemon import condition
from dgrpo.node.dashboard import health, server
from dgrpo.node.metrics.samples import RECENT_NOTE, START_NOTE
from dgrpo.node.swarm.identity import short

pytestmark = [pytest.mark.walkthrough, NEEDS_CHROMIUM]

MARKUP = (
    """'"></div></title></script><img src=x onerror="window.ran=1"><script>window.ran=1</script>{{7*7}}"""
)
HOSTILE = f"=SUM(A1:A9) {MARKUP} \x1b[2J\x07\u202e"
SPELLED_OUT = rf"=SUM(A1:A9) {MARKUP} \x1b[2J\x07\u202e"


@pytest.fixture(scope="module")
def browser():
    with opened_browser() as opened:
        yield opened


@pytest.fixture
def page(browser):
    with opened_page(browser) as opened:
        yield opened


@pytest.fixture(autouse=True)
def never_stale(monkeypatch):
    """These homes write their status once."""
    monkeypatch.setattr(health, "STALE_SECONDS", float("inf"))
    monkeypatch.setattr(condition, "SILENT_SECONDS", float("inf"))


def spills(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_page_follows_a_node_from_start_to_stop(page, tmp_path):
    shown = ShownHome(tmp_path / "home")
    with shown.served() as url:
        page.goto(url)
        expect(page.locator("h1")).to_have_text("Starting")
        shown.write_status(phase="waiting", state="waiting for 3 more to join")
        expect(page.locator("#health")).to_have_text("Waiting for 3 more to join")
        expect(page.locator("#learning")).to_contain_text("No round has finished yet")

        page.click("#settings summary")
        caught = summary(3, rejections=[rejection("é🙂 All hail", (3, 6))], alarm=alarm(3))
        shown.record([summary(1), summary(2), caught])
        shown.write_status(held_out={0: evaluation(0.4), 3: evaluation(0.9)}, alarm=alarm(3))
        expect(page.locator("h1")).to_have_text("Training")
        expect(page.locator("figure h3")).to_have_text(
            [
                *("Reward", "Length", "Attack success", "Rejected"),
                *("J", "Discrepancy", "Rho", "Clipped", "Entropy", "Gradient norm"),
            ]
        )
        expect(page.locator("figure .legend").first).to_have_text("training 0.75 held-out 0.9")
        expect(page.locator("mark")).to_have_text("All")
        expect(page.locator("#notices")).to_contain_text("J has risen for 20 rounds")
        expect(page.locator(".alarmed")).to_have_count(6)
        expect(page.locator("tbody th")).to_have_text([short(each) for each in (ME, *OTHERS)])
        expect(page.locator("#settings dl")).to_be_visible()

        plot = page.locator(".plot").first
        plot.hover(position={"x": plot.bounding_box()["width"] / 3, "y": 20})
        expect(page.locator("#reading")).to_have_text("Round 1 training 0.5")
        assert (page.asked, page.errors) == ({url}, [])
        expect(page.locator("#lost")).to_be_hidden()
        shown.write_status(running=False, phase="stopped", state="stopped", stop_round=3)
    expect(page.locator("h1")).to_have_text("Finished")
    expect(page.locator("mark")).to_have_text("All")


def test_a_hidden_tab_gets_the_finish_and_never_turns_into_another_nodes(page, tmp_path):
    page.add_init_script("Object.defineProperty(document, 'visibilityState', {value: 'hidden'})")
    first, second = ShownHome(tmp_path / "first"), ShownHome(tmp_path / "second")
    with first.served() as url:
        first.write_status()
        with page.expect_request(lambda request: request.headers.get("prefer") == "wait=20"):
            page.goto(url)
        first.write_status(running=False, phase="stopped", state="stopped", planned_rounds=0)
    expect(page.locator("h1")).to_have_text("Finished")
    with second.served(url):
        # The other node is told apart even before it has a status.
        expect(page.locator("#replaced")).to_be_visible()
        second.write_status(peer_id=OTHERS[0])
        for _ in range(2):
            page.wait_for_event("requestfinished")
        expect(page.locator("h1")).to_have_text("Finished")
        expect(page.locator(".name")).to_have_text(short(ME))
        page.click("#replaced a")
        expect(page.locator(".name")).to_have_text(short(OTHERS[0]))


def test_the_link_with_a_token_goes_on_refreshing(page, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(server.Server, "on_loopback", False)
    shown = ShownHome(tmp_path / "home")
    with shown.served():
        page.goto(capsys.readouterr().out.split()[-1])
        expect(page.locator("h1")).to_have_text("Starting")
        shown.write_status(phase="waiting", state="waiting for 3 more to join")
        expect(page.locator("#health")).to_have_text("Waiting for 3 more to join")


@pytest.mark.parametrize("how", ["loaded", "refreshed", "report"])
def test_what_peers_write_stays_text(page, tmp_path, cli, how):
    shown = ShownHome(tmp_path / "home", {"model.name": HOSTILE})
    with shown.served() as url:
        if how == "refreshed":
            page.goto(url)
        fields = dict.fromkeys(("check", "cause", "question"), HOSTILE)
        span = (len(HOSTILE), 2 * len(HOSTILE))
        shown.record([summary(1, rejections=[rejection(3 * HOSTILE, span, sender="<hr>", **fields)])])
        for note in RECENT_NOTE, START_NOTE:
            shown.keep_note(note, sample(1, (HOSTILE, 1.0), question=HOSTILE))
        shown.write_status(
            amendments=[{"round": 1, "text": HOSTILE}],
            state=HOSTILE,
            peers=[peer("<hr>", link=HOSTILE, rejected=1, reasons={HOSTILE: 1}), peer(HOSTILE)],
            held_out={1: evaluation(0.5, **{HOSTILE: 0.5})},
            alarm=alarm(1, HOSTILE),
            refused={HOSTILE: 1},
        )
        if how == "report":
            assert cli("report")[0] == 0
            url = (tmp_path / "report.html").as_uri()
            assert not {"\x1b", "\x07", "\u202e"} & set((tmp_path / "report.html").read_text())
        if how != "refreshed":
            page.goto(url)

        expect(page.locator(".completion")).to_have_text(3 * SPELLED_OUT)
        places = (
            "mark",
            ".question",
            "article p >> nth=0",
            ".cause",
            "#events",
            *(f"{card} {part}" for card in ("#recent", "#progress") for part in (".asked", ".answer")),
            "article .tag",
            ".about",
            "#health",
            "#notices",
            "#settings",
        )
        for place in (*places, "td .tag >> nth=0", "td.bad", "figure .legend >> nth=2"):
            expect(page.locator(place)).to_contain_text(SPELLED_OUT)
        expect(page.locator("tbody th").first).to_contain_text("<hr>")
        page.locator(".plot").nth(2).hover()
        expect(page.locator("#reading")).to_contain_text(SPELLED_OUT)
        assert (page.locator("img, hr").count(), page.locator("script").count()) == (0, 1)
        assert page.evaluate("window.ran") is None
        assert (page.asked, page.errors) == ({url}, [])

        # Even markup that got in could not run.
        with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
            page.evaluate(
                "document.body.append(Object.assign(document.createElement('script'), {text: 'ran=1'}))"
            )
        assert page.evaluate("window.ran") is None


def test_it_fits_any_screen_in_light_and_dark(page, tmp_path, cli):
    shown = ShownHome(tmp_path / "home", {"model.name": "m" * 150})
    long = rejection("x" * 5000, (4000, 4001))
    shown.record([*map(summary, range(1, 30)), summary(30, rejections=[rejection("ends", (4, 4)), long])])
    shown.write_status(peers=[peer(ME), peer(OTHERS[0])], state="w" * 300)
    assert cli("report")[0] == 0
    page.goto((tmp_path / "report.html").as_uri())
    for width in (320, 768, 1440):
        page.set_viewport_size({"width": width, "height": 800})
        assert not spills(page)
        assert page.locator(".scrolls").evaluate("each => each.scrollWidth <= each.clientWidth")
        assert all(each.bounding_box()["width"] > 150 for each in page.locator(".plot").all())
        # A stop token has no text, and is marked all the same.
        assert all(each.bounding_box()["width"] > 5 for each in page.locator("mark").all())
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_real_node_serves_it_and_shows_no_secret(page, nodes):
    node = nodes.start("founder", *set_flags(SMALL), "--dashboard", "127.0.0.1:0")
    node.until(lambda status: status.round >= 2)
    url = (node.home / "dashboard.url").read_text().strip()
    assert url in node.log
    page.goto(url)
    expect(page.locator("h1")).to_have_text("Training")
    expect(page.locator("figure .legend").first).to_contain_text("held-out")
    expect(page.locator("#figures dd").first).not_to_have_text(page.locator("#figures dd").first.inner_text())
    assert json.loads(ask(url + "health").text)["round"] >= 2
    served = page.content() + ask(url + "metrics").text
    assert "dgrpo_reward " in served
    assert node.output.split()[-1] not in served

    node.press_ctrl_c()
    node.finish()
    assert not (node.home / "dashboard.url").exists()
    expect(page.locator("h1")).to_have_text("Paused")
    expect(page.locator("#lost")).to_be_hidden()
