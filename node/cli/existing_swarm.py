"""Applies the flags of `start` to a node that joins or resumes a swarm, whose manifest is fixed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dgrpo.node.config.local import as_hub_name
from dgrpo.node.config.manifest_file import resolve_manifest, unstated_changed_defaults
from dgrpo.node.config.presets import kept_from_earlier_preset
from dgrpo.node.daemon.plan import Plan
from dgrpo.node.errors import InputError
from dgrpo.node.paths import user_path
from dgrpo.node.policy.model.source import local_folder
from dgrpo.node.protocol.membership.genesis import Genesis
from dgrpo.node.protocol.membership.invites import Invite, decode_invite
from dgrpo.node.swarm.manifest import require_valid
from dgrpo.node.swarm.task_settings import AUTO, CUSTOM, FIXED_TASKS, TaskSettings

# Each node chooses its own files and when to stop, so these keys cannot contradict a swarm's manifest.
_OWN_KEYS = ("task.data", "task.eval_data", "rounds")


def invite_of(join: str | None, swarm_file: Path | None, preset: str | None) -> Invite | None:
    """Return the invite that `--join` gives, if any. It cannot be combined with another manifest."""
    if join is None:
        return None
    if swarm_file or preset:
        raise InputError("--join takes the swarm's own manifest, so leave out --swarm and --preset")
    return decode_invite(join)


def plan_for_existing_swarm(
    plan: Plan,
    genesis: Genesis | None,
    swarm_file: Path | None,
    preset: str | None,
    settings: dict[str, Any],
    model: str | None,
) -> Plan:
    """Return the plan with this machine's files and the manifest values that the flags expect.

    Flags may only repeat the swarm's settings, or name local copies of its data and model. `genesis` is None
    for a joiner, whose flags are checked once a peer has sent it the manifest. The copies are not looked
    for yet, so that all that are missing can be named together.
    """
    if genesis and plan.invite and plan.invite.swarm != genesis.swarm:
        raise InputError(f"{plan.home.folder} belongs to another swarm; give this node its own --home")
    require_valid(settings)
    local = plan.local.with_remembered(plan.home.remembered()) if genesis else plan.local
    stated = settings
    if swarm_file or preset:
        kept = kept_from_earlier_preset(preset, genesis.manifest.flat()) if genesis else {}
        stated = resolve_manifest(swarm_file, preset, kept | settings, rewards=local.rewards).flat()
    ignored = {*_OWN_KEYS, *unstated_changed_defaults(swarm_file, preset, settings)}
    expected = {key: value for key, value in stated.items() if key not in ignored}
    if model or ("model.name" in stated and local_folder(stated["model.name"])):
        # A local copy is checked by its digests, so its name does not matter.
        expected.pop("model.name", None)
    if genesis:
        for key in _settled_at_founding(expected, genesis.manifest.task) - settings.keys():
            del expected[key]

    for key in filter(stated.get, ("task.data", "task.eval_data")):
        if on_hub := as_hub_name(stated[key], Path()):
            expected[key] = on_hub
        else:
            path = user_path(stated[key]).absolute()
            local = replace(local, data=path) if key == "task.data" else replace(local, eval_data=path)
    # Only a flag changes these, since in a heterogeneous swarm they are this member's own.
    if "defenses" in settings:
        local = replace(local, defenses=tuple(settings["defenses"]))
    if name := model or settings.get("model.name"):
        local = replace(local, model=_model_copy(name))
    plan = replace(plan, local=local, expected=expected)
    if genesis:
        plan.require_fit(genesis.manifest)
    return plan


def _model_copy(name: str) -> str:
    """Return a model's name, or else the full path of its folder, which may be missing."""
    try:
        return str(local_folder(name) or name)
    except InputError:
        return str(user_path(name).absolute())


def _settled_at_founding(stated: dict[str, Any], task: TaskSettings) -> set[str]:
    """Return the keys whose defaults were replaced at founding to suit the founder's data or model.

    They are not compared, so that the file or preset that founded a swarm can also resume it.
    """
    settled = {
        "task.name": any({stated.get("task.name"), task.name} == {each, CUSTOM} for each in FIXED_TASKS),
        "task.instruction": (stated.get("task.instruction"), task.instruction) == (AUTO, ""),
        "task.answer_in": bool(task.reward_functions) and stated.get("task.answer_in") == AUTO,
    }
    return set(filter(settled.get, settled))
