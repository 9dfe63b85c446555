import re

from support.paths import ROOT

from dgrpo.node.config.manifest_page import COMMAND, page
from dgrpo.node.config.presets import PRESETS
from dgrpo.node.swarm.manifest import Manifest

PAGE = ROOT / "docs/manifest.md"


def test_the_page_is_what_the_code_says():
    is_current = PAGE.read_text(encoding="utf-8") == page()
    assert is_current, f"docs/manifest.md is stale; run: {COMMAND}"


def test_every_key_has_an_entry_with_its_default_bounds_and_meaning():
    keys, presets = page().split("## Presets")
    entries = {
        key: rest for key, *rest in re.findall(r"^- `([\w.]+) = (.*?)`(?: \((.*?)\))?: (.+)", keys, re.M)
    }
    assert entries.keys() == Manifest().flat().keys()
    assert entries["grpo.group"] == [
        "12",
        "2\N{EN DASH}1,024",
        "The completions for each prompt, which make a group.",
    ]
    assert entries["grpo.lr"][:2] == ["0.00015", "> 0, ≤ 1"]
    assert entries["topology"][:2] == ['"horizontal"', "`horizontal`, `vertical`"]
    assert entries["replicas"][1] == "`auto`, `all`, 1\N{EN DASH}256"
    assert all(f"`{name}`" in presets for name in PRESETS)
    assert f'`model.name = "{PRESETS["smol"]["model.name"]}"`' in presets
