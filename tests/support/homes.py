"""Homes with real ledgers, made by running a lone node in this process."""

import asyncio
import json
from types import SimpleNamespace

from dgrpo.node.config.local import Local, published
from dgrpo.node.daemon.node import run_node
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.metrics.measures import Evaluation, RoundSummary
from dgrpo.node.store.home import Home
from dgrpo.node.store.ledger import open_ledger
from dgrpo.node.store.recovery import resumable_genesis
from support.nodes import LOOPBACK
from support.trainers import small_manifest


def train(folder, rounds, settings=None, model=None, on_round=lambda summary: None, **plan):
    """Founds a swarm in the folder, or resumes the one that is there."""
    home = Home(folder)
    manifest, local = published(small_manifest(settings), Local(model=model, device="cpu", threads=1))
    audience = SimpleNamespace(ready=lambda founded: None, round_applied=on_round)
    with home.locked():
        resumable_genesis(home)
        asyncio.run(run_node(Plan(home, local, (LOOPBACK,), manifest, rounds=rounds, **plan), audience))
    return home


def measured(home):
    with open_ledger(home.ledger_file) as ledger:
        return {at: Evaluation.model_validate_json(each) for at, each in ledger.evaluations().items()}


def best_round(home):
    return max((each.reward, at) for at, each in measured(home).items())[1]


def digests(home):
    with open_ledger(home.ledger_file) as ledger:
        return {
            each.round: each.weights_digest
            for each in map(RoundSummary.model_validate_json, ledger.summaries())
        }


def answer(cli, *arguments):
    code, out, errors = cli(*arguments, "--json")
    assert code == 0, errors
    return json.loads(out)
