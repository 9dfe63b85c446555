"""The failures that an operator reads as one line."""


class InputError(Exception):
    """Something the user gave is wrong: a flag, a setting, a file or an invite."""


class Halt(Exception):
    """The node cannot go on safely. The message names the peer or setting at fault."""
