"""The `export` command, which writes a trained model and may push it to the hub."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dgrpo.node.cli import options, stored_home
from dgrpo.node.cli.heavy_imports import heavy_imports
from dgrpo.node.cli.round_choice import Round, chosen_round, is_by_reward, parse_round
from dgrpo.node.cli.stopping import is_measuring_last_round, wait_until_stopped
from dgrpo.node.cli.views.terminal import number, print_json
from dgrpo.node.errors import InputError
from dgrpo.node.escaping import escaped
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home, read_stored
from dgrpo.node.tasks.reward_files import reward_files

if TYPE_CHECKING:
    from dgrpo.node.history.model_card import Record
    from dgrpo.node.history.pushing import Repository

log = logging.getLogger(__name__)

Data = Annotated[Path | None, Option(metavar="PATH", help="This machine's copy of the training data.")]


def export(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A new or empty folder.")],
    home_folder: options.HomeFolder = options.DEFAULT_HOME,
    wanted: Round = None,
    adapter: Annotated[bool, Option("--adapter", help="Write the LoRA adapter, not a merged model.")] = False,
    private: Annotated[
        bool, Option("--private", help="Include worked examples from the data, and the base model's path.")
    ] = False,
    evaluate: Annotated[
        bool, Option(help="Measure the round on held-out prompts, if the node has not.")
    ] = True,
    push: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="Upload it to this private repository on the hub.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Push to a public repository instead.")] = False,
    data: Data = None,
    rewards: options.Rewards = None,
    model: stored_home.BaseModelCopy = None,
    device: options.Device = "auto",
    judge: options.JudgeAssignments = None,
    swarm_file: stored_home.LostSwarmFile = None,
    preset: stored_home.LostPreset = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a Hugging Face folder, with a model card."""
    folder, choice = user_path(folder).resolve(), parse_round(wanted)
    repository = _repository(push, public=public, private=private)
    # So that a push which failed can be tried again.
    record = _earlier_export(folder) if repository else None
    if record and (choice == record.round or not stored_home.is_used(Home(user_path(home_folder)))):
        _require_same(
            folder, record, record.swarm_id, choice if isinstance(choice, int) else record.round, adapter
        )
    else:
        home = stored_home.used_home(home_folder)
        remembered = stored_home.remembered_if_readable(home)
        given = replace(
            stored_home.local_from_flags(device, None, data, judge), rewards=reward_files(rewards)
        )
        local = stored_home.local_from_home(remembered, given, model)
        rules, local = stored_home.stated_rules(swarm_file, preset, local)
        with heavy_imports():
            from dgrpo.node.history.exporting import Wanted, require_empty, write_export
            from dgrpo.node.history.rounds import open_history

        if not record:
            require_empty(folder)
        if evaluate and not isinstance(choice, int) and is_measuring_last_round(home):
            # That round may turn out to be the best.
            wait_until_stopped(home)
        with open_history(home, remembered, rules) as history:
            chosen = chosen_round(history, choice)
            if record:
                _require_same(folder, record, history.swarm.hex(), chosen, adapter)
            else:
                if repository:
                    repository.require_room_for(history.swarm.hex())
                has_rivals = history.best is not None and history.held_out.keys() != {chosen}
                is_best = has_rivals and is_by_reward(history, choice)
                how = Wanted(
                    chosen,
                    is_best=is_best,
                    or_stored=wanted is None,
                    adapter=adapter,
                    private=private,
                    evaluate=evaluate,
                )
                record = write_export(folder, history, how, local)
    if not as_json:
        _print_export(folder, record)
    url = repository.push(folder, record) if repository else None
    if as_json:
        print_json(record)
    elif url:
        print(f"Pushed to {escaped(url)}, which is {'public' if public else 'private'}.")


def _repository(name: str | None, *, public: bool, private: bool) -> "Repository | None":
    if name is None:
        if public:
            raise InputError("--public is for the repository that --push names")
        return None
    if private:
        raise InputError(
            "--private adds rows of the data and local paths, which are never pushed; "
            "leave it out, since a repository is private unless you add --public"
        )
    from dgrpo.node.history.pushing import Repository

    return Repository(name.strip(), public=public)


def _earlier_export(folder: Path) -> "Record | None":
    from dgrpo.node.history.model_card import RECORD_FILE, Record

    return read_stored(folder / RECORD_FILE, Record) if folder.is_dir() else None


def _require_same(folder: Path, record: "Record", swarm_id: str, round_number: int, adapter: bool) -> None:
    """Raise unless the export that is in the folder already is the one that was asked for."""
    if (record.swarm_id, record.round, record.adapter) != (swarm_id, round_number, adapter):
        raise InputError(
            f"{folder} holds round {record.round} of swarm {record.swarm_id:.8}; name a new or empty folder, "
            f"or push that one with --round {record.round} and {'' if record.adapter else 'no '}--adapter"
        )
    log.info("%s holds this export already", folder)


def _print_export(folder: Path, record: "Record") -> None:
    print(f"Exported round {record.round} of swarm {record.swarm_id:.8} to {escaped(str(folder))}")
    print(f"Weights digest: {escaped(record.weights_digest)}")
    if record.held_out:
        chose = ", which also chose this round" * record.chosen_by_held_out
        print(f"Held-out reward: {number(record.held_out.reward)}{chose}")
    print("Its README.md shows how to load and prompt it.", flush=True)
