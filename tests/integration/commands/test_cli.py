"""The commands that need no running node, and what bad input gets."""

import json
import subprocess
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chains import ADDRESSES, KEYS
from support.programs import program
from support.shared_files import shared_file

from dgrpo.node.config.manifest_file import parse_assignments, read_settings
from dgrpo.node.config.presets import PRESETS
from dgrpo.node.errors import InputError
from dgrpo.node.protocol.membership.invites import decode_invite, make_invite
from dgrpo.node.swarm.manifest import Manifest

INVITE = make_invite(KEYS[0], bytes(32), ADDRESSES).encode()


@pytest.mark.parametrize("name", PRESETS)
def test_init_writes_every_key_with_a_comment_and_reads_back_as_the_preset(cli, tmp_path, name):
    assert cli("init", "swarm.toml", "--preset", name, "--set", "seed=7")[0] == 0
    wanted = Manifest().changed(PRESETS[name] | {"seed": 7}).flat()
    if "task.name" not in PRESETS[name]:
        assert tomllib.loads((tmp_path / "swarm.toml").read_text())["task"]["name"] == "auto"
        del wanted["task.name"]
    assert read_settings(tmp_path / "swarm.toml") == wanted
    lines = (tmp_path / "swarm.toml").read_text().splitlines()
    assert all(lines[at - 1].startswith("#") for at, line in enumerate(lines) if line[:1].isalpha())


def test_init_does_not_overwrite(cli, tmp_path):
    (tmp_path / "mine.toml").write_text("seed = 3")
    assert cli("init", "mine.toml")[0] == 2
    assert tomllib.loads((tmp_path / "mine.toml").read_text()) == {"seed": 3}


def test_a_manifest_may_have_a_bom_and_crlf_and_its_paths_start_beside_it(tmp_path):
    (tmp_path / "m.toml").write_bytes(b'\xef\xbb\xbfgrace = 5\r\n\r\n[task]\r\ndata = "rows.jsonl"\r\n')
    assert read_settings(tmp_path / "m.toml") == {"grace": 5, "task.data": str(tmp_path / "rows.jsonl")}


def test_set_reads_values_as_people_type_them():
    typed = [
        "grpo.lr=1e-4",
        "topology = vertical",
        "drills=True",
        "task.data=2024",
        "defenses=a, b",
        "slack=.5",
    ]
    assert list(parse_assignments(typed).values()) == [1e-4, "vertical", True, "2024", ["a", "b"], 0.5]
    assert [parse_assignments([f"replicas={each}"])["replicas"] for each in (2, "all")] == [2, "all"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lab --set grpo.lrr=1", "unknown manifest key 'grpo.lrr'; did you mean grpo.lr?"),
        ("swarm --set grpo.group=1", "bad value for grpo.group: 1"),
        ("swarm --set grpo.lr=fast", "bad value for grpo.lr: 'fast'"),
        ("swarm --set grpo.lr=nan", "bad value for grpo.lr"),
        ("swarm --set seed=true", "bad value for seed"),
        ("swarm --set topology=diagonal", "bad value for topology"),
        ("swarm --set prompts=chosen", 'needs topology = "vertical"'),
        ("swarm --set sampling.max_tokens=60000", "the limit is"),
        ("swarm --set allowlist=bob", "bad value for allowlist"),
        ("swarm --set seed", "KEY=VALUE"),
        ("swarm --set min_members=5", "would wait for ever"),
        ("swarm --set task.name=chess", "unknown task 'chess'"),
        ("swarm --preset huge", "unknown preset 'huge'"),
        ("swarm --attack nuke", "unknown attack 'nuke'"),
        ("swarm --defense prayer", "unknown defense 'prayer'"),
        ("swarm --swarm absent.toml", "absent.toml"),
        ("swarm --swarm typo.toml", "typo.toml: unknown manifest key 'grpo.groups'"),
        ("swarm --swarm broken.toml", "line 2"),
        ("swarm --swarm newer.toml", "version 2"),
        ("swarm --swarm typo.toml --preset tiny", "not both"),
        ("swarm --set task.data=absent.jsonl", "absent.jsonl"),
        ("lab --set model.name=./absent", "./absent"),
        ("lab --device abacus", "unknown device 'abacus'"),
        ("lab --set sampling.max_tokens=9000", "the model reads at most"),
        ("start --set task.data=absent.jsonl", "absent.jsonl"),
        ("start --join nonsense", "bad invite"),
        (f"start --join {INVITE[:-9]}", "cut short"),
        (f"start --join {INVITE} --preset tiny", "leave out"),
        (f"start --join {INVITE} --set grpo.lr=fast", "bad value for grpo.lr"),
        (f"start --join {INVITE} --data absent.jsonl", "absent.jsonl"),
        ("start --home typo.toml", "typo.toml"),
        ("status", "no node has run in"),
        ("peers --json", "no node has run in"),
        ("invite", "no node has run in"),
        ("replay", "no ledger to replay"),
        ("pause", "no node is running"),
        ("fork", "no node has run in"),
        ("fork --set model.name=other", "cannot set model.name"),
        ("fork --set lora.rank=4", "cannot set lora.rank"),
        ("lab --set lora.rank=4 --set lora.targets=query", "no linear layer query; it has down_proj"),
        ("swarm --memory activations=lots", "--memory: bad value for activations"),
        ("start --memory ram=4", "--memory: unknown key 'ram'"),
        ("lab --engine vllm --seeds 2", "one process runs one vLLM"),
        ("start --announce example.org:4001", "should look like /ip4/"),
        ("start --relay /ip4/127.0.0.1/tcp/1", "--relay '/ip4/127.0.0.1/tcp/1'"),
        ("relay --home here --announce /ip4/1.2.3/tcp/1", "should look like /ip4/"),
        ("swarm --set max_strikes=5 --set strike_rounds=2", "nobody could be evicted"),
        ("swarm --attack anchor --set slack=0", "with some slack"),
        ("calibrate --data absent.jsonl", "absent.jsonl"),
        ("score absent.jsonl --task gsm8k", "absent.jsonl"),
        ("init nowhere/swarm.toml", "no folder nowhere"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_gets_one_line_that_names_the_cause(cli, tmp_path, arguments, cause):
    (tmp_path / "typo.toml").write_text("[grpo]\ngroups = 4\n")
    (tmp_path / "broken.toml").write_text("seed = 1\ntopology = vertical\n")
    (tmp_path / "newer.toml").write_text("version = 2\n")
    code, out, err = cli(*arguments.split())
    assert code != 0
    assert out == ""
    (line,) = err.splitlines()
    assert cause in line


@pytest.mark.parametrize("address", ["localhost:4001", "/ip4/127.0.0.1/tcp/99999"])
def test_a_bad_address_to_listen_on_is_named(cli, address):
    code, _, errors = cli("start", "--listen", address)
    assert code == 2
    assert errors.splitlines()[-1].startswith(f"error: cannot listen on {address}")


def test_a_second_swarm_does_not_overwrite_the_first_ones_folder(cli, tmp_path):
    cli("init", "swarm.toml", "--set", "min_members=4")
    before = (tmp_path / "swarm.toml").read_text()
    code, _, err = cli("swarm", "--out", ".", "--set", "seed=5")
    assert (code, (tmp_path / "swarm.toml").read_text()) == (2, before)
    assert "holds another swarm, with seed = 0" in err


def test_an_invite_survives_being_wrapped_and_quoted():
    assert decode_invite(f' "{INVITE[:70]}\r\n  {INVITE[70:]}"\n').encode() == INVITE


@given(st.integers(0, len(INVITE) - 1), st.characters(codec="utf-8").filter(lambda each: not each.isspace()))
def test_any_mistyped_invite_is_refused(place, character):
    if INVITE[place] != character:
        with pytest.raises(InputError, match="bad invite"):
            decode_invite(INVITE[:place] + character + INVITE[place + 1 :])


def test_score_prints_each_rows_reward(cli):
    cases = shared_file("cases/rewards.jsonl")
    code, out, _ = cli("score", cases, "--task", "gsm8k")
    assert code == 0
    assert out.split() == [str(json.loads(line)["reward"]) for line in cases.read_text().splitlines()]


@pytest.mark.parametrize(
    ("module", "unwanted"), [("dgrpo.node.cli.app", "torch"), ("dgrpo.node.lab.run", "hivemind")]
)
def test_heavy_libraries_load_only_when_needed(module, unwanted):
    loaded = subprocess.check_output(program("loaded_modules", module), text=True).split()
    assert module in loaded and not {unwanted, "tensorboard", "wandb"} & set(loaded)
