"""The `eval` command, which scores a home's round or any model."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from dgrpo.node.cli import options, stored_home
from dgrpo.node.cli.heavy_imports import heavy_imports
from dgrpo.node.cli.round_choice import Round, chosen_round, parse_round
from dgrpo.node.cli.views.terminal import number, print_json
from dgrpo.node.config.local import published
from dgrpo.node.config.manifest_file import resolve_manifest
from dgrpo.node.errors import InputError
from dgrpo.node.escaping import escaped
from dgrpo.node.paths import user_path
from dgrpo.node.protocol.membership.genesis import DATA_DIGEST
from dgrpo.node.store.home import Home
from dgrpo.node.store.recovery import surviving_genesis
from dgrpo.node.swarm.manifest import require_valid, stored_manifest
from dgrpo.node.tasks.reward_files import reward_files

if TYPE_CHECKING:
    from dgrpo.node.history.model_card import Record
    from dgrpo.node.history.scoring import HeldOutScore

log = logging.getLogger(__name__)

# No other manifest key can change a score.
_SCORING_KEYS = ("task.", "sampling.", "attack.", "seed", "model.template_args", "model.follow_template")
_ALL_ROWS = 100_000


def evaluate(
    context: Context,
    home_folder: Annotated[
        Path | None,
        Option(
            "--home", envvar="DGRPO_HOME", metavar="DIR", help="The node to score, or to take the task from."
        ),
    ] = None,
    wanted: Round = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="Score this in place of a home: a folder, an adapter's, or a hub name."),
    ] = None,
    base: Annotated[
        str | None, Option(metavar="PATH", help="This machine's copy of the base model of a --model adapter.")
    ] = None,
    swarm_file: options.SwarmFile = None,
    preset: options.Preset = None,
    assignments: options.Assignments = None,
    eval_data: Annotated[
        str | None, Option(metavar="FILE", help="Score on all of these rows, not on the held-out ones.")
    ] = None,
    data: Annotated[
        str | None,
        Option(metavar="PATH", help="This machine's copy of the training data, or the rows for a --model."),
    ] = None,
    rewards: options.Rewards = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    judge: options.JudgeAssignments = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a home's round, or a model, on held-out prompts."""
    settings, choice = options.flag_settings(assignments), parse_round(wanted)
    require_valid(settings)
    if irrelevant := [key for key in settings if not key.startswith(_SCORING_KEYS)]:
        raise InputError(
            f"--set {irrelevant[0]} has no bearing on a score, which needs only a task and a model"
        )
    if base and not model:
        raise InputError("--base is the base model of an adapter, so name one with --model")
    if model and wanted:
        raise InputError("--round chooses among a home's weights, so leave it out with --model")
    if (swarm_file or preset) and not model:
        raise InputError("--swarm and --preset give the task for a --model; a home has its own")
    rows = {"task.eval_data": eval_data, "task.eval_size": settings.get("task.eval_size", _ALL_ROWS)}
    other_rows = rows | {"task.eval_skips_seen": False} if eval_data else {}
    changes, files = settings | other_rows, reward_files(rewards)
    home = None if swarm_file or preset else _named_home(context, home_folder, model)
    with heavy_imports():
        from dgrpo.node.history.rounds import open_history
        from dgrpo.node.history.scoring import Scorer, export_record, score_model, score_round

    record = export_record(model) if model and not (swarm_file or preset) else None
    # An export's own home knows where its data, reward files and base model are.
    own_home = home or Home(user_path(options.DEFAULT_HOME))
    genesis = (
        surviving_genesis(own_home) if record and os.access(own_home.folder, os.R_OK | os.X_OK) else None
    )
    is_own = record and genesis and genesis.swarm.hex() == record.swarm_id
    if model and record and (is_own or not home):
        local = stored_home.local_from_flags(device, threads, data, judge)
        digests = genesis.digests if genesis and is_own else {}
        if is_own:
            local = stored_home.local_from_home(stored_home.remembered_if_readable(own_home), local)
        scorer = Scorer(stored_manifest(record.settings), local, changes, files, digests)
        score = score_model(model, base, scorer, record.data_digest)
        if not changes:
            _warn_unless_as_recorded(score, record)
    elif home:
        local = stored_home.local_from_flags(device, threads, data, judge)
        remembered = stored_home.remembered_if_readable(home)
        with open_history(home, remembered) as history:
            local = stored_home.local_from_home(remembered, local).with_revisions_of(history.genesis)
            chosen = history.last if model else chosen_round(history, choice)
            scorer = Scorer(history.manifest_of(chosen), local, changes, files, history.genesis.digests)
            if model:
                log.info("the task is that of the node in %s", home.folder)
                score = score_model(model, base, scorer, history.genesis.digests.get(DATA_DIGEST))
            else:
                score = score_round(history, chosen, scorer)
    else:
        assert model
        stated = options.flag_settings(assignments, data=data)
        # A task's wording may depend on the model that its manifest names.
        stated |= {} if swarm_file or preset else {"model.name": model}
        local = stored_home.local_from_flags(device, threads, None, judge)
        manifest, local = published(resolve_manifest(swarm_file, preset, stated, rewards=files), local)
        scorer = Scorer(manifest, local, other_rows, files)
        score = score_model(model, base, scorer)
    if as_json:
        print_json(score)
    else:
        _print_score(score, drills=scorer.manifest.drills)


def _named_home(context: Context, folder: Path | None, model: str | None) -> Home | None:
    """Return the home to score or to take the task from. A model needs none, even where DGRPO_HOME is set."""
    if not model:
        return stored_home.used_home(folder or options.DEFAULT_HOME)
    source = context.get_parameter_source("home_folder")
    is_typed = source is not None and source.name == "COMMANDLINE"
    if folder and (is_typed or stored_home.is_used(Home(user_path(folder)))):
        return stored_home.used_home(folder)
    return None


def _warn_unless_as_recorded(score: "HeldOutScore", record: "Record") -> None:
    if record.held_out and number(record.held_out.reward) != number(score.reward):
        rounding = ", or native arithmetic rounds differently here" * (
            record.settings["arithmetic"] != "exact"
        )
        log.warning(
            "the model card has %s; the files of weights, rows or rewards differ from the swarm's%s",
            number(record.held_out.reward),
            rounding,
        )


def _print_score(score: "HeldOutScore", *, drills: bool) -> None:
    spread = "" if score.standard_error is None else f" +/- {score.standard_error:.3f} (standard error)"
    attacks = [f"{name} {rate:.1%}" for name, rate in score.asr.items() if rate]
    lines = {
        "model": score.model or f"round {score.round} of swarm {score.swarm_id:.8}",
        "task": f"{score.task}: {score.prompts:,} prompts, {score.completions:,} completions",
        "reward": number(score.reward) + spread,
        **{f"  {name}": number(mean) for name, mean in score.rewards.items() if len(score.rewards) > 1},
        "length": f"{number(score.length, 1)} tokens",
    }
    if drills:
        lines["payloads"] = ", ".join(attacks) or "no attack's payload shows"
    for name, value in lines.items():
        print(f"{escaped(name):<9} {escaped(value)}")
