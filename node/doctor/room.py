"""The memory that this process could have, in bytes. A container's limit counts."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Where the tree is mounted, the files with a group's limit and use, and its count of cached files.
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache")
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "file")


@dataclass(frozen=True)
class Room:
    total: int
    # What others have left. This process's own use counts as free, since a node would take its place.
    free: int
    # What sets the total.
    holder: str = "this machine"


def host_room(root: Path = Path("/")) -> Room:
    if not (root / "proc/meminfo").exists():
        # macOS does not say what it could free.
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Room(total, total)
    machine = _counts(root / "proc/meminfo")
    rooms = [Room(1024 * machine["MemTotal"], 1024 * machine["MemAvailable"]), *_cgroup_rooms(root)]
    tightest = min(rooms, key=lambda room: room.total)
    own = 1024 * _counts(root / "proc/self/status").get("RssAnon", 0)
    return Room(tightest.total, min(tightest.total, own + min(room.free for room in rooms)), tightest.holder)


def _cgroup_rooms(root: Path) -> Iterator[Room]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        # A parent's limit binds too, and a container may see its own group as the root.
        own = Path(group.lstrip("/"))
        for folder in (root / mount / each for each in (own, *own.parents)):
            if (folder / limit_file).exists() and (
                limit := (folder / limit_file).read_text().strip()
            ) != "max":
                used = int((folder / usage_file).read_text()) - _counts(folder / "memory.stat").get(cache, 0)
                yield Room(int(limit), max(0, int(limit) - used), "this container or cgroup")


def _counts(path: Path) -> dict[str, int]:
    lines = (line.replace(":", " ").split() for line in path.read_text().splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}
