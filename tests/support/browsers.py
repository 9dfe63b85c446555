"""Chromium, for the tests of the dashboard."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.nodes import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NEEDS_CHROMIUM = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@contextmanager
def opened_browser():
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def opened_page(browser):
    """It keeps what it has asked for and its errors, which include anything that its policy blocks."""
    with browser.new_context() as context:
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        page.asked, page.errors = set(), []
        page.on("request", lambda request: page.asked.add(request.url))
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        yield page


def screenshots(page, name):
    """Saves the page on a dark phone and a light desktop, if DGRPO_SCREENSHOTS names a folder."""
    if folder := os.environ.get("DGRPO_SCREENSHOTS"):
        for device, width, scheme in ("phone", 375, "dark"), ("desktop", 1280, "light"):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder) / f"{name}-{device}.png", full_page=True)
