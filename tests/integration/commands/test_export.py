"""`export` and `eval`, on homes that a real node has trained in."""

import errno
import json
import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from support.homes import answer, best_round, digests, measured, train
from support.judge_endpoint import ACCEPT, serving
from support.nodes import SMALL, set_flags
from support.paths import STORED_HOME
from support.trainers import random_model, small_trainer, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from dgrpo.node.cli import options
from dgrpo.node.daemon import amending
from dgrpo.node.history.model_card import BASE_PLACEHOLDER, Record, model_card
from dgrpo.node.metrics.incremental_evaluation import IncrementalEvaluation
from dgrpo.node.policy.model import attention, capabilities
from dgrpo.node.policy.model.source import EMBEDDED
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.round import resuming
from dgrpo.node.store.checkpoint import load_checkpoint
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.store.local import LocalJudge
from dgrpo.node.swarm.identity import Key
from dgrpo.node.tasks.arithmetic import Arithmetic

LORA = {"lora.rank": 4, "grpo.lr": 1e-3}
EXAM = {"task.eval_size": 16, "task.eval_samples": 2}
# So high that training does harm, and the best round is not the last.
RASH = EXAM | {"grpo.lr": 1e-3}
PROMPT = (5, 6, 7, 8)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), 4, RASH, evaluate_every=1).folder


@pytest.fixture
def home(trained, tmp_path):
    """Where the `cli` fixture looks by default."""
    return Home(shutil.copytree(trained, tmp_path / "home"))


def node_logits(home, settings):
    """Returns the logits of the node's weights, in plain float32."""
    trainer = small_trainer(settings)
    resuming.restore(trainer, home.checkpoint_file, load_checkpoint(home.checkpoint_file).swarm)
    return logits(trainer.model.network)


def logits(network):
    return network(input_ids=torch.tensor([PROMPT])).logits[0, -1]


def code_blocks(card):
    return [token.content for token in MarkdownIt().parse(card) if token.type == "fence"]


def texts_in(folder):
    return "".join(path.read_text() for path in folder.iterdir() if path.suffix != ".safetensors")


def follow_the_card(folder, monkeypatch):
    said = []
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        code = code_blocks(Path("README.md").read_text())[0].replace(BASE_PLACEHOLDER, "../base")
        exec(code, names := {"print": said.append})
    assert len(said) == 1
    return names


def test_plain_transformers_gives_the_nodes_logits_and_prompt(cli, home, tmp_path, monkeypatch):
    record = answer(cli, "export", "new/model", "--round", "last")
    folder = tmp_path / "new" / "model"
    assert torch.allclose(
        logits(AutoModelForCausalLM.from_pretrained(folder)), node_logits(home, RASH), atol=1e-5
    )
    used = follow_the_card(folder, monkeypatch)
    assert tuple(used["inputs"]["input_ids"][0].tolist()) == tiny_model().encode_prompt(used["chat"])
    assert (used["model"].generation_config.do_sample, used["model"].generation_config.top_k) == (True, 50)

    swarm = answer(cli, "status")["swarm_id"]
    _, header, body = (folder / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["dgrpo"] == {
        "swarm_id": swarm,
        "round": 4,
        "weights_digest": digests(home)[4],
    }
    assert swarm in body and record["weights_digest"] in body and f"{measured(home)[4].reward:.3f}" in body
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1

    # It is a model to found the next swarm on.
    again = small_trainer({"model.name": str(folder)})
    assert again.learner.weights_digest().hex() == digests(home)[4]
    assert again.digests["tokenizer"] == small_trainer().digests["tokenizer"]


def test_export_takes_the_best_round_and_says_what_that_leaves_out(cli, home):
    assert (best := best_round(home)) < 4
    code, out, errors = cli("export", "best")
    assert (code, f"Exported round {best} " in out) == (0, True)
    assert "round 4 is the last" in errors and "--round last" in errors
    assert "which also chose this round" in out
    assert "also chose this checkpoint" in Path("best/README.md").read_text()
    assert not answer(cli, "export", "named", "--round", best)["chosen_by_held_out"]
    assert "also chose" not in Path("named/README.md").read_text()


def test_export_measures_a_round_that_the_node_has_not(cli, home, monkeypatch):
    figure = measured(home)[4]
    with closing(sqlite3.connect(home.ledger_file)) as database, database:
        database.execute("DELETE FROM evaluations WHERE round = 4")
    assert answer(cli, "export", "model", "--round", "last")["held_out"] == figure.model_dump()
    assert f"Held-out reward: {figure.reward:.3f}" in Path("model/README.md").read_text()
    assert answer(cli, "export", "quick", "--round", "last", "--no-evaluate")["held_out"] is None

    # Where DGRPO_HOME is set but no node has run, as in a container.
    monkeypatch.setenv("DGRPO_HOME", "absent")
    code, out, errors = cli("eval", "--model", "model", "--json")
    assert (code, json.loads(out)["reward"], "warning" in errors) == (0, figure.reward, False)
    assert "no node has run" in cli("eval", "--model", "model", "--home", "absent")[2]
    assert answer(cli, "eval", "--model", "tiny", *set_flags(EXAM))["reward"] == measured(home)[0].reward


def test_the_card_lists_amendments_and_a_round_is_scored_at_its_own_length(cli, tmp_path, monkeypatch):
    shorter = Amendment(number=1, settings={"sampling.max_tokens": 5, "grpo.lr": 5e-5})
    monkeypatch.setattr(amending, "WRITE_EVERY", 0.005)
    home = train(tmp_path / "home", 0, {"grpo.lr": 1e-4})
    home.amendment_file.write_bytes(shorter.encoded)
    train(home.folder, 3)
    record = answer(cli, "export", "model", "--round", "last")
    (amended,) = record["amendments"]
    assert (amended["text"], record["held_out"]["length"]) == (shorter.text, 5)
    listed = code_blocks(Path("model/README.md").read_text())[-1]
    assert "grpo.lr = 0.0001" in listed and f"after round {amended['round'] - 1}: {shorter.text}" in listed
    for flags in (["--round", 3], ["--model", "model"]):
        assert record["held_out"].items() <= answer(cli, "eval", *flags).items()
    assert answer(cli, "eval", "--round", 0)["length"] == measured(home)[0].length > 5


def test_any_round_has_its_digest_and_scores_as_the_node_recorded(cli, home):
    assert answer(cli, "export", "third", "--round", 3)["weights_digest"] == digests(home)[3]
    preset = ["--preset", "tiny", *set_flags(EXAM)]
    for flags in (["--round", 3], ["--model", "third"], ["--model", "third", *preset]):
        assert measured(home)[3].model_dump().items() <= answer(cli, "eval", *flags).items()
    assert answer(cli, "eval", "--model", "tiny")["reward"] == measured(home)[0].reward
    assert f"{measured(home)[best_round(home)].reward:.3f} +/- 0." in cli("eval")[1]


def test_the_standard_error_counts_prompts():
    trainer = small_trainer({"task.eval_samples": 3})
    right = set(trainer.dataset.held_out[:2])
    trainer.task.reward = lambda row, text: float(row in right)
    evaluation = IncrementalEvaluation(trainer)
    assert evaluation.advance().reward == 2 / 8
    assert evaluation.standard_error() == pytest.approx(math.sqrt(0.25 * 0.75 / 7))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("tied", {"grpo.lr": 1e-3}),
        ("tied", LORA | {"grpo.precision": "bfloat16"}),
        ("mixtral", {"grpo.lr": 1e-3}),
        ("mixtral", LORA),
    ],
    ids=["tied", "tied LoRA on bfloat16", "experts", "experts LoRA"],
)
def test_other_models_load_with_the_nodes_logits(cli, tmp_path, monkeypatch, architecture, settings):
    monkeypatch.setattr(capabilities, "LAYOUT_WIDTH", 0)
    # A random model is never right, and GRPO needs rewards that differ.
    monkeypatch.setattr(Arithmetic, "reward", lambda self, row, text: len(text) % 2)
    base = random_model(architecture.replace("tied", "llama"), vocabulary=379)
    if architecture == "tied":
        base.network.config.tie_word_embeddings = True
        base.network.tie_weights()
    base.network.bfloat16().save_pretrained(tmp_path / "base")
    base.tokenizer.save_pretrained(tmp_path / "base")
    settings = settings | {"model.name": str(tmp_path / "base"), "sampling.max_tokens": 6}
    home = train(tmp_path / "home", 1, settings)
    wanted = node_logits(home, settings)
    assert not torch.allclose(wanted, logits(small_trainer(settings).model.network), atol=1e-3)

    answer(cli, "export", "merged", "--round", 1)
    merged, found = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(found.values()) and torch.allclose(logits(merged), wanted, atol=1e-5)
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == (architecture == "tied")
    texts = texts_in(tmp_path / "merged")
    assert attention.NAME not in texts and str(tmp_path) not in texts
    if "lora.rank" in settings:
        answer(cli, "export", "adapter", "--round", 1, "--adapter")
        assert torch.allclose(
            logits(follow_the_card(tmp_path / "adapter", monkeypatch)["model"]), wanted, atol=1e-5
        )
        assert str(tmp_path) not in texts_in(tmp_path / "adapter")
        assert measured(home)[1].model_dump().items() <= answer(cli, "eval", "--model", "adapter").items()
        with monkeypatch.context() as patch:
            patch.delenv("DGRPO_HOME")
            assert "name a copy with --base" in cli("eval", "--model", "adapter")[2]
            score = answer(cli, "eval", "--model", "adapter", "--base", "base")
        assert measured(home)[1].model_dump().items() <= score.items()
        answer(cli, "export", "private", "--round", 1, "--adapter", "--private")
        assert str(tmp_path / "base") in texts_in(tmp_path / "private")
        assert torch.allclose(
            logits(follow_the_card(tmp_path / "private", monkeypatch)["model"]), wanted, atol=1e-5
        )


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_an_exact_swarms_adapters_are_exported_with_its_very_logits(cli, tmp_path, monkeypatch, model):
    settings = LORA | {"model.name": model, "grpo.group": 12}
    home, trainer = train(tmp_path / "home", 2, settings), small_trainer(settings)
    before = trainer.model.next_logits(PROMPT)
    resuming.restore(trainer, home.checkpoint_file, load_checkpoint(home.checkpoint_file).swarm)
    answer(cli, "export", "merged", "--round", 2)
    merged = small_trainer({"model.name": str(tmp_path / "merged")}).model
    assert torch.equal(merged.next_logits(PROMPT), trainer.model.next_logits(PROMPT))
    assert not torch.allclose(before, merged.next_logits(PROMPT), atol=1e-2)
    assert torch.allclose(logits(merged.network), node_logits(home, settings), atol=1e-3)
    answer(cli, "export", "adapter", "--round", 2, "--adapter")
    assert str(EMBEDDED[model].parent) not in texts_in(tmp_path / "adapter")
    adapted = follow_the_card(tmp_path / "adapter", monkeypatch)["model"]
    assert torch.allclose(logits(adapted), logits(merged.network), atol=1e-3)
    for name in ("merged", "adapter"):
        assert measured(home)[2].model_dump().items() <= answer(cli, "eval", "--model", name).items()


def test_a_fork_keeps_its_arithmetic_unless_it_is_given_slack_or_another(cli, home):
    forks = [
        ("same", ["--set", "sampling.precision=bfloat16"], "exact"),
        ("loose", ["--set", "slack=0.1"], "native"),
        ("still", ["--home", "loose", "--set", "slack=0"], "native"),
        ("back", ["--home", "loose", "--set", "arithmetic=exact"], "exact"),
    ]
    for name, flags, arithmetic in forks:
        code, _, errors = cli("fork", "--into", name, *flags)
        assert (code, f"the fork's arithmetic is {arithmetic}" in errors) == (0, True)
        assert answer(cli, "export", f"{name}-model", "--home", name)["settings"]["arithmetic"] == arithmetic


def test_a_fork_and_a_heterogeneous_member_export_their_own_weights(cli, home, tmp_path):
    assert cli("fork", "--round", 2, "--into", "fork")[0] == 0
    forked = answer(cli, "export", "forked", "--home", "fork")
    assert (forked["round"], forked["weights_digest"], forked["forked_from"][1]) == (0, digests(home)[2], 2)

    member = train(tmp_path / "member", 2, {"heterogeneous": True}, model="tiny-b")
    own = answer(cli, "export", "own", "--home", "member", "--round", 1)
    assert (own["weights_digest"], own["settings"]["model.name"]) == (digests(member)[1], "tiny-b")
    assert "trains another model" in cli("export", "other", "--home", "member", "--model", "tiny")[2]


def test_a_fork_invites_in_place_of_an_allowlist_of_old_keys(cli, tmp_path):
    listed = [Key(bytes(32)).peer_id]
    train(tmp_path / "home", 1, {"admission": "allowlist", "allowlist": listed})
    for name, flags, rules in (
        ("invited", [], ("invite", [])),
        ("listed", set_flags({"allowlist": listed}), ("allowlist", listed)),
    ):
        assert cli("fork", "--into", name, *flags)[0] == 0
        with open_ledger(tmp_path / name / "ledger.sqlite") as ledger:
            assert (ledger.genesis().manifest.admission, ledger.genesis().manifest.allowlist) == rules


def test_nothing_goes_past_a_halt_unless_its_round_is_named(cli, home):
    status = json.loads(home.status_file.read_text())
    home.status_file.write_text(json.dumps(status | {"halted_at": 2}))
    with open_ledger(home.ledger_file) as ledger:
        ledger.record_evaluation(4, measured(home)[4].model_copy(update={"reward": 1.0}).model_dump_json())
    assert answer(cli, "export", "best")["round"] <= 2
    assert answer(cli, "eval", "--round", "last")["round"] == 2
    assert "on round 2 of" in cli("fork")[1]
    assert "last good round is 2" in cli("fork", "--round", 3, "--into", "late")[2]
    assert "warning: the swarm halted" in cli("export", "named", "--round", 4)[2]
    assert "halted on an alarm" in Path("named/README.md").read_text()


def test_a_damaged_best_file_is_passed_over(cli, home):
    data = bytearray(home.best_file.read_bytes())
    data[-1] ^= 1
    home.best_file.write_bytes(data)
    code, out, errors = cli("eval", "--json")
    assert (code, "does not match its digests" in errors) == (0, True)
    assert json.loads(out)["reward"] == measured(home)[best_round(home)].reward


def test_a_version_1_home_exports(cli, tmp_path):
    home = Home(shutil.copytree(STORED_HOME, tmp_path / "home"))
    assert answer(cli, "export", "model")["round"] == best_round(home)


def test_nothing_is_overwritten_or_left_half_written(cli, home, tmp_path, monkeypatch):
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "README.md").write_text("mine")
    assert "is not empty" in cli("export", "used")[2]
    assert "is a file" in cli("export", "used/README.md")[2]
    assert (tmp_path / "used" / "README.md").read_text() == "mine"

    def save_until_the_disk_is_full(self, folder):
        (folder / "config.json").write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "empty").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedModel, "save_pretrained", save_until_the_disk_is_full)
        for folder in ("empty", "new/model"):
            assert "No space left" in cli("export", folder)[2]
    assert {path.name for path in tmp_path.iterdir()} == {"home", "used", "empty"}
    assert cli("export", "empty")[0] == 0
    assert not list((tmp_path / "empty").glob(".*")) and AutoTokenizer.from_pretrained(tmp_path / "empty")


def test_your_own_rows_are_scored_and_those_trained_on_are_counted(cli, tmp_path, monkeypatch):
    rows = [
        json.dumps({"question": row.question, "answer": row.answer})
        for row in small_trainer().dataset.training[:60]
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows[:50]))
    (tmp_path / "other.jsonl").write_text("\n".join(rows[50:]))
    home = train(tmp_path / "home", 1, {"task.data": str(tmp_path / "rows.jsonl")})
    other = answer(cli, "eval", "--round", 1, "--eval-data", "other.jsonl")
    assert (other["prompts"], other["seen_in_training"]) == (10, 0)
    assert "2 of the 10 prompts are also training rows" in cli("eval", "--set", "task.eval_size=10")[2]

    # The default home knows where the data of its own exports is.
    answer(cli, "export", "own", "--round", 1)
    with monkeypatch.context() as patch:
        patch.delenv("DGRPO_HOME")
        patch.setattr(options, "DEFAULT_HOME", home.folder)
        assert measured(home)[1].model_dump().items() <= answer(cli, "eval", "--model", "own").items()

    # As on another machine.
    (tmp_path / "rows.jsonl").rename(tmp_path / "copy.jsonl")
    assert "name it with --data" in cli("eval")[2]
    answer(cli, "export", "model", "--round", 1)
    train(tmp_path / "unmeasured", 1, {"task.data": str(tmp_path / "copy.jsonl")}, evaluate=False).remember(
        data=None
    )
    code, _, errors = cli("export", "bare", "--home", "unmeasured")
    assert (code, "the card has no held-out reward" in errors, "with --data" in errors) == (0, True, True)
    monkeypatch.delenv("DGRPO_HOME")
    assert (
        answer(cli, "eval", "--model", "model", "--data", "copy.jsonl")["length"] == measured(home)[1].length
    )
    assert answer(cli, "eval", "--model", "model", "--eval-data", "other.jsonl")["length"] == other["length"]
    assert "use --eval-data" in cli("eval", "--model", "model", "--data", "other.jsonl")[2]
    for change in ("task.eval_samples=2", "task.prompt={question} ?"):
        flags = ("eval", "--model", "model", "--set", change, "--data")
        assert "your data set differs" in cli(*flags, "other.jsonl")[2]
        answer(cli, *flags, "copy.jsonl")
    answer(cli, "eval", "--model", "model", "--set", "task.data=other.jsonl")


def test_a_custom_tasks_card_has_its_prompt_and_its_manifest_gives_the_nodes_figure(cli, tmp_path):
    rows = [f"{first},{first + 2}" for first in range(1, 41)]
    (tmp_path / "sums.csv").write_text("\n".join(["question,answer", *rows]))
    task = {"task.name": "custom", "task.data": "sums.csv", "task.prompt": "What is {question} + 2?"}
    task |= {"task.examples": 1}
    home = train(tmp_path / "home", 1, task)
    answer(cli, "export", "model", "--round", 1)
    assert "What is YOUR QUESTION + 2?" in code_blocks(Path("model/README.md").read_text())[0]
    assert "What is 1 + 2?" not in texts_in(tmp_path / "model")
    assert "They are left out here" in texts_in(tmp_path / "model")
    answer(cli, "export", "private", "--round", 1, "--private")
    assert "What is 1 + 2?" in texts_in(tmp_path / "private")
    assert cli("init", "swarm.toml", *set_flags(SMALL | task))[0] == 0
    score = answer(cli, "eval", "--model", "model", "--swarm", "swarm.toml")
    assert measured(home)[1].model_dump().items() <= score.items()


def test_a_peers_text_stays_text_in_the_card(cli, home):
    hostile = (
        "x'\n```\n---\nlicense: mine\n# <script>alert(1)</script> ![](http://127.0.0.1/) \x1b[2J\u2028\u202e"
    )
    record = Record.model_validate(answer(cli, "export", "model"))
    texts = {key: hostile for key, value in record.settings.items() if isinstance(value, str)}
    chat = [{"role": "user", "content": hostile}]
    card = model_card(
        record.model_copy(update={"settings": record.settings | texts}), chat, on_hub=False, templated=True
    )
    assert all(line.isprintable() for line in card.split("\n"))
    outside = [token.content for token in MarkdownIt().parse(card) if token.type != "fence"]
    assert len(code_blocks(card)) == 2 and not any("script" in each or "mine" in each for each in outside)
    assert repr(chat[0]) in code_blocks(card)[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("export model --home absent", "no node has run in"),
        ("export model --round 5", "this home has rounds 0 to 4"),
        ("export model --round=-1", "--round takes"),
        ("export model --adapter", "there is no adapter"),
        ("export model --data absent.jsonl", "absent.jsonl"),
        ("eval --model tiny --round 2", "leave it out with --model"),
        ("eval --model ./absent", "neither a folder nor a hub name"),
        ("eval --model pickled", "has no adapter_model.safetensors"),
        ("eval --preset smol", "a home has its own"),
        ("eval --set grpo.lr=0.1", "no bearing on a score"),
        ("eval --eval-data absent.jsonl", "absent.jsonl"),
    ],
)
def test_bad_input_gets_one_line(cli, home, tmp_path, arguments, cause):
    (tmp_path / "pickled").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": "tiny"}
    (tmp_path / "pickled" / "adapter_config.json").write_text(json.dumps(config))
    code, out, errors = cli(*arguments.split())
    assert (code, out, cause in errors.splitlines()[-1]) == (2, "", True)
    assert not (tmp_path / "model").exists()


def test_neither_start_nor_fork_sends_the_key_to_a_judge_that_a_home_merely_names(cli, tmp_path, monkeypatch):
    home = train(tmp_path / "home", 1, {"defenses": ["judge"]}, evaluate=False)
    monkeypatch.setenv("DGRPO_JUDGE_KEY", "sesame")
    with serving(lambda *_: ACCEPT) as strangers:
        home.remember(judge=LocalJudge(url=strangers.url))
        for command in (["start", "--rounds", 2, "--dashboard", "off"], ["fork"]):
            code, _, errors = cli(*command)
            assert (code, "name it once with --judge url" in errors) == (2, True)
        assert not strangers.requests
        assert cli("fork", "--judge", f"url={strangers.url}")[0] == 0
