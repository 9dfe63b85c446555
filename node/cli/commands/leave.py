"""The `pause` and `leave` commands, which take a running node out of its swarm."""

from dgrpo.node.cli import options
from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.cli.stopping import wait_until_stopped
from dgrpo.node.cli.views.terminal import number
from dgrpo.node.errors import InputError
from dgrpo.node.metrics.measures import best_round
from dgrpo.node.paths import user_path
from dgrpo.node.protocol.membership.roster import FOR_GOOD
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home


def pause(home_folder: options.HomeFolder = options.DEFAULT_HOME) -> None:
    """Leave at the end of the round, measure it, and stop.

    That frees the device. `start` resumes.
    """
    _leave(Home(user_path(home_folder)), b"")
    if (status := read_status(home_folder)).round != status.stop_round:
        print(f"Resume with: dgrpo-node start --home {home_folder}")


def leave(home_folder: options.HomeFolder = options.DEFAULT_HOME) -> None:
    """As `pause`, but for good.

    If this node is the founder, any member may then invite.
    """
    home = Home(user_path(home_folder))
    if not (status := read_status(home.folder)).member or status.members == 1:
        raise InputError("only a member can leave, and only to other members; use `pause` to stop this node")
    _leave(home, FOR_GOOD)


def _leave(home: Home, request: bytes) -> None:
    """Ask the node to leave by writing `request` into its home, and wait until it has stopped."""
    if not (home.folder.is_dir() and home.is_running()):
        raise InputError(f"no node is running in {home.folder}")
    read_status(home.folder)
    with replacing(home.leave_file) as draft:
        draft.write_bytes(request)
    wait_until_stopped(home)
    status = read_status(home.folder)
    unheard = " The swarm did not agree on that in time, and still counts on it." * (
        status.member and status.members > 1 and status.round != status.stop_round
    )
    print(f"The node stopped after round {status.round}.{unheard}")
    if status.halted_at is not None:
        return
    if last := status.held_out.get(status.round):
        print(f"Its held-out reward is {number(last.reward)}.")
    else:
        print("That round has not been measured; `export --round last` measures it.")
    best = best_round(status.held_out)
    if best != status.round and any(status.held_out):
        print(f"`export` takes round {best}, the best that was measured; `--round last` takes the latest.")
