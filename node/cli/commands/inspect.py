"""The `inspect` command, which shows a round's completions from the ledger."""

import logging
from typing import Annotated

from rich.console import Console
from rich.text import Text
from typer import Option

from dgrpo.node import entry_points
from dgrpo.node.cli.options import DEFAULT_HOME, AsJson, HomeFolder
from dgrpo.node.cli.views.terminal import print_json
from dgrpo.node.cli.views.transcript import transcript_heading, transcript_lines
from dgrpo.node.config.local import Local
from dgrpo.node.daemon.observing import observe
from dgrpo.node.errors import InputError
from dgrpo.node.history.transcript import (
    Transcript,
    last_round_with_rejections,
    read_transcript,
)
from dgrpo.node.paths import user_path
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST, Genesis
from dgrpo.node.store.home import Home
from dgrpo.node.store.read_only_ledger import read_only_ledger
from dgrpo.node.swarm.identity import PeerId

log = logging.getLogger(__name__)

# Data files up to this size load in a moment.
CHEAP_BYTES = 2_000_000


def inspect(
    home_folder: HomeFolder = DEFAULT_HOME,
    round_number: Annotated[
        int | None, Option("--round", min=1, metavar="N", help="The default is the last one applied.")
    ] = None,
    peer: Annotated[
        str | None, Option(metavar="NAME", help="Only this sender's: its name or peer id, or part of either.")
    ] = None,
    prompt: Annotated[int | None, Option(min=0, metavar="N", help="Only this prompt's, from 0.")] = None,
    rejected: Annotated[
        bool, Option("--rejected", help="Only the rejected ones, by default of the last round that has any.")
    ] = False,
    questions: Annotated[
        bool | None, Option(help="Load the data set for its questions. By default, only a small one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a round's completions, with the failing token marked."""
    home = Home(user_path(home_folder))
    if not home.ledger_file.exists():
        raise InputError(f"{home.folder} has no ledger: {observe(home).state}")
    with read_only_ledger(home) as ledger:
        if (genesis := ledger.genesis()) is None:
            raise InputError(f"the node in {home.folder} has not joined a swarm yet")
        if rejected and round_number is None:
            round_number = last_round_with_rejections(ledger)
        transcript = read_transcript(ledger, genesis, round_number)
        manifest = ledger.chain(genesis).amendments.in_round(transcript.round).manifest
    if prompt is not None and prompt >= manifest.grpo.prompts:
        raise InputError(f"--prompt {prompt}: a round has prompts 0 to {manifest.grpo.prompts - 1}")
    if questions:
        _add_questions(transcript, home, genesis)
    elif questions is None:
        _add_questions_if_cheap(transcript, home, genesis)

    heading, sender = (
        transcript_heading(transcript),
        None if peer is None else _find_sender(peer, transcript),
    )
    transcript.shares = [each for each in transcript.shares if sender in (None, each.sender)]
    transcript.unrecorded = {
        each: count for each, count in transcript.unrecorded.items() if sender in (None, each)
    }
    transcript.completions = [
        each
        for each in transcript.completions
        if sender in (None, each.sender)
        and prompt in (None, each.prompt)
        and (each.verdict == "rejected" or not rejected)
    ]
    if as_json:
        print_json(transcript)
        return
    console = Console()
    console.print(
        Text(heading, style="bold"), *transcript_lines(transcript, console), sep="\n", soft_wrap=True
    )
    if manifest.heterogeneous:
        log.info(
            "a heterogeneous swarm agrees on no rewards, so its ledger has none; `peers` shows their means"
        )


def _add_questions_if_cheap(transcript: Transcript, home: Home, genesis: Genesis) -> None:
    """Add the questions if the data is small and on this machine. Missing data is only a warning."""
    task, local = genesis.manifest.task, home.remembered()
    files = [path for named, path in [(task.data, local.data), (task.eval_data, local.eval_data)] if named]
    # Which rows are too long is known only once the model is loaded.
    is_local = (bool(task.data) or task.name == "arithmetic") and not task.max_prompt_tokens
    try:
        if is_local and all(path and path.stat().st_size <= CHEAP_BYTES for path in files):
            _add_questions(transcript, home, genesis)
        else:
            log.info("--questions loads the data set, and shows each prompt's question")
    except (InputError, OSError) as error:
        log.warning("the questions are left out: %s", error)


def _add_questions(transcript: Transcript, home: Home, genesis: Genesis) -> None:
    from dgrpo.node.tasks.dataset import dataset_for

    settings, remembered = genesis.manifest.task, home.remembered()
    local = Local(model=remembered.model, revisions=remembered.revisions).with_revisions_of(genesis)
    task = entry_points.build("task", settings.name, settings)
    dataset = dataset_for(task, local.pinned(settings), remembered.data, remembered.eval_data)
    if dataset.digest != genesis.digests[DATA_DIGEST]:
        raise InputError(f"the rows of {remembered.data or 'the task'} are no longer the swarm's")
    if settings.max_prompt_tokens:
        from dgrpo.node.round.assembly import without_long_rows

        dataset = without_long_rows(genesis.manifest, local, task, dataset)
    for each in transcript.completions:
        # A rejected contribution may name any row.
        if 0 <= each.row < len(dataset.training):
            each.question = dataset.training[each.row].question


def _find_sender(given: str, transcript: Transcript) -> PeerId:
    """Return the one sender whose name or peer id contains `given`."""
    names, wanted = {each.sender: each.name for each in transcript.shares}, given.strip()
    found = [peer for peer, name in names.items() if wanted.lower() in name.lower()]
    found = found or [peer for peer in names if wanted in peer]
    if len(found) != 1:
        listed = ", ".join(names[peer] for peer in found or names)
        trouble = (
            "fits more than one sender" if found else f"had no share of round {transcript.round}; these had"
        )
        raise InputError(f"--peer {given!r:.80} {trouble}: {listed}")
    return found[0]
