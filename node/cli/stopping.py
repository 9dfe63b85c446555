"""Waits for a node to end, which it does only once it has measured its last round."""

import logging
import time
from contextlib import suppress

from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import InputError
from dgrpo.node.store.home import Home, read_stored

log = logging.getLogger(__name__)

POLL_EVERY = 0.2


def is_measuring_last_round(home: Home) -> bool:
    with suppress(InputError):
        status = read_stored(home.status_file, Status) if home.is_running() else None
        return status is not None and status.phase == "stopping"
    return False


def wait_until_stopped(home: Home) -> None:
    is_told = False
    while home.is_running():
        if not is_told and is_measuring_last_round(home):
            log.info("the node has left, and is measuring its last round on held-out prompts")
            is_told = True
        time.sleep(POLL_EVERY)
