"""Compares a node's estimated memory with what there is, and looks for settings that would fit."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from dgrpo.node.doctor.disk import USUAL_MEMBERS
from dgrpo.node.doctor.examined_node import ExaminedNode
from dgrpo.node.doctor.memory_estimate import Workload, device_bytes, host_bytes, with_engine_that_fits
from dgrpo.node.doctor.model_info import measure
from dgrpo.node.doctor.results import CheckResult, failure, format_bytes, ok, warning
from dgrpo.node.policy.model.settings import Engine

# The values that a remedy suggests.
LEAN_SAMPLER_TOKENS = 2048
LEAN_RANK = 16


# For each version: the mount point, the files with a group's limit and its use, and the key of cached files.
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "file")


class MemoryLimit(NamedTuple):
    total: int
    free: int
    # The machine, container or GPU that sets the total.
    name: str = "this machine"


def check_memory(node: ExaminedNode, work: Workload) -> CheckResult:
    """Compare the estimate with the total memory, and with the free memory unless the node is running."""
    limit, founding = host_limit(), node.plan.founding is not None
    if work.device.type == "cuda":
        if (on_host := host_bytes(work)) > limit.total:
            detail = f"loading needs about {format_bytes(on_host)}"
            detail += f", and {limit.name} has {format_bytes(limit.total)}"
            return failure("memory", detail, "add memory" + (", or choose a smaller model.name" * founding))
        # Asking what is free makes a CUDA context, which would take memory from a running node.
        free = 0 if node.running else torch.cuda.mem_get_info(work.device)[0]
        limit = MemoryLimit(
            torch.cuda.get_device_properties(work.device).total_memory, free, str(work.device)
        )
        work = with_engine_that_fits(work, limit.total)
    parts = device_bytes(work)
    needed = sum(parts.values())
    largest = ", ".join(f"{name} {format_bytes(size)}" for name, size in Counter(parts).most_common(3))
    detail = f"needs about {format_bytes(needed)} ({largest}); {limit.name} has {format_bytes(limit.total)}"
    detail += "" if node.running else f", with {format_bytes(limit.free)} free"
    pooled = sum(device_bytes(replace(work, members=USUAL_MEMBERS)).values())
    if not work.is_shared and pooled > needed:
        detail += f"; among {USUAL_MEMBERS} members it needs {format_bytes(pooled)}"
    figures = {"needed": needed, "total": limit.total, "free": limit.free, "parts": parts}
    if needed > limit.total:
        return failure("memory", detail, _remedy(work, limit.total, founding), **figures)
    if needed > limit.free and not node.running:
        return warning(
            "memory", detail, f"stop other programs, or {_remedy(work, limit.free, founding)}", **figures
        )
    return ok("memory", detail, **figures)


def host_limit(root: Path = Path("/")) -> MemoryLimit:
    """Return the tightest limit of the machine and this process's cgroups, which are read under `root`."""
    machine, own = psutil.virtual_memory(), psutil.Process().memory_info()
    limits = [MemoryLimit(machine.total, machine.available), *_cgroup_limits(root)]
    # This process's own memory counts as free, since a node would take its place.
    free = min(each.free for each in limits) + own.rss - getattr(own, "shared", 0)
    tightest = min(limits, key=lambda each: each.total)
    return tightest._replace(free=min(tightest.total, free))


def _cgroup_limits(root: Path) -> Iterator[MemoryLimit]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        # A parent's limit binds too, and a container may see its own group as the root.
        own = Path(group.lstrip("/"))
        for folder in (root / mount / each for each in (own, *own.parents)):
            if (file := folder / limit_file).exists() and (limit := file.read_text().strip()) != "max":
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage_file).read_text()) - int(counts.get(cache, 0))
                yield MemoryLimit(int(limit), max(0, int(limit) - used), "this container or cgroup")


def _remedy(work: Workload, available: int, founding: bool) -> str:
    """Return advice that names the flags with which the node would fit, if there are any."""
    flags, needed = [], sum(device_bytes(work).values())
    for flag, leaner in _savings(work, founding):
        if (less := sum(device_bytes(leaner).values())) < needed:
            flags.append(flag)
            needed = less
        if needed <= available:
            return f"add {' '.join(flags)}, which needs about {format_bytes(needed)}"
    larger = "use a machine, container or --device with more memory"
    if founding or work.manifest.heterogeneous:
        return f"choose a smaller --model, or {larger}"
    return f"{larger}, since the swarm's model.name is fixed and no --memory setting saves enough"


def _savings(work: Workload, founding: bool) -> Iterator[tuple[str, Workload]]:
    """Yield flags that save memory, each with the workload after it and all before it.

    Those that do not change the trained weights come first.
    """
    for setting, value in (("activations", 0), ("sampler_tokens", LEAN_SAMPLER_TOKENS)):
        lowered = {setting: min(value, getattr(work.local.memory, setting))}
        work = replace(work, local=replace(work.local, memory=work.local.memory.model_copy(update=lowered)))
        yield f"--memory {setting}={value}", work
    work = replace(work, engine=Engine.TRANSFORMERS)
    yield "--engine transformers", work
    work = replace(work, judge=None)
    yield "--judge url=URL", work
    if founding and not work.manifest.lora.rank:
        manifest = work.manifest.changed({"lora.rank": LEAN_RANK})
        work = replace(work, manifest=manifest, model=measure(work.model.config, manifest))
        yield f"--set lora.rank={LEAN_RANK}", work
    # This would make an exact swarm native, which is too high a price for memory.
    if founding and not work.is_exact:
        manifest = work.manifest.changed({"grpo.precision": "bfloat16"})
        yield "--set grpo.precision=bfloat16", replace(work, manifest=manifest)
