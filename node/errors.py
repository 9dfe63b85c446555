"""The failures that an operator reads as one line."""


class InputError(Exception):
    """Something the user gave is wrong: a flag, a setting, a file or an invite."""

    exit_status = 2


class Halt(Exception):
    """The node cannot go on safely. The message names the peer or setting at fault."""


class Finished(Halt):
    """This swarm has ended for this node, so starting it again would not help."""

    exit_status = 3


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for a one-line message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
