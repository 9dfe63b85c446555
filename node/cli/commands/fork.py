"""The `fork` command, which founds a new swarm on the weights of an old one."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from dgrpo.node.cli import options, stored_home
from dgrpo.node.config.local import Local
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home
from dgrpo.node.store.recovery import resumable_genesis, signs_of_swarm
from dgrpo.node.swarm.manifest import require_valid
from dgrpo.node.tasks.reward_files import reward_files


def fork(
    home_folder: options.HomeFolder = options.DEFAULT_HOME,
    round_number: Annotated[
        int | None, Option("--round", min=0, metavar="N", help="The default is the last good one.")
    ] = None,
    assignments: options.Assignments = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="The rows that the fork trains on, as a file or hub name.")
    ] = None,
    rewards: options.Rewards = None,
    model: stored_home.BaseModelCopy = None,
    into: Annotated[
        Path | None, Option(metavar="DIR", help="The new home. The default is the old one's name and -fork.")
    ] = None,
    device: options.Device = "auto",
    swarm_file: stored_home.LostSwarmFile = None,
    preset: stored_home.LostPreset = None,
    judge: options.JudgeAssignments = None,
) -> None:
    """Found a new swarm on the weights of an agreed round. The old home is left as it is."""
    settings = options.flag_settings(assignments, data=data)
    require_valid(settings)
    if fixed := [key for key in settings if key.startswith(("model.name", "model.trim_vocabulary", "lora."))]:
        raise InputError(f"a fork goes on with the same weights, so it cannot set {fixed[0]}")
    home = stored_home.used_home(home_folder)
    remembered = stored_home.remembered_if_readable(home)
    # The fork is this user's own node, so it keeps the judge's endpoint.
    kept = Local(judge=options.local_judge(judge)).with_remembered(remembered).judge
    local = stored_home.local_from_home(remembered, Local(device=device, judge=kept), model)
    files = reward_files(rewards)
    if swarm_file or preset:
        local = replace(local, rewards=local.rewards or files)
    rules, local = stored_home.stated_rules(swarm_file, preset, local)
    new = Home(user_path(into).absolute() if into else home.folder.with_name(f"{home.folder.name}-fork"))
    with new.locked():
        if signs_of_swarm(new) or resumable_genesis(new):
            raise InputError(f"{new.folder} has a swarm already; name another folder with --into")
        from dgrpo.node.history.forking import found_fork
        from dgrpo.node.history.rounds import open_history

        with open_history(home, remembered, rules) as history:
            origin = found_fork(history, new, round_number, settings, local, files)
    print(
        f"Founded a swarm on round {origin.round} of {origin.swarm.hex():.8}. Run it, and invite the others:"
    )
    print(f"dgrpo-node start --home {shlex.quote(str(new.folder))}")
