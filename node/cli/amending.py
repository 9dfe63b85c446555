"""Hands an amendment to the founder's running node, and waits until the members have agreed on it."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from dgrpo.node.cli.commands.status import read_status
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.wire import Refused
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home
from dgrpo.node.store.read_only_ledger import read_only_ledger
from dgrpo.node.swarm.identity import short

log = logging.getLogger(__name__)

POLL_EVERY = 0.2
_MAY_PASS = "a block may hold it all the same, which `dgrpo-node status` would show"


@contextmanager
def founders_chain(home: Home) -> Iterator[Chain]:
    """Yield the chain of a swarm that this home's running node may amend, and keep other commands waiting."""
    status, chain = read_status(home.folder), _chain(home)
    if status.peer_id != (founder := chain.genesis.founder):
        raise InputError(
            f"only the founder, {short(founder)}, may amend this swarm; run this with its --home"
        )
    if chain.is_stopped or chain.halted_at is not None:
        raise InputError("this swarm has ended; `dgrpo-node fork` founds a new one on its weights")
    if not status.running:
        raise InputError(
            f"the founder's node has to ask the members, so start the one in {home.folder} first"
        )
    try:
        held = FileLock(f"{home.amendment_file}.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            "another amendment is waiting for the members; try again once it is agreed"
        ) from None
    with held:
        yield chain


def agree_on(home: Home, chain: Chain, amendment: Amendment) -> Chain:
    """Return the chain once a block holds the amendment. Ending the command first withdraws it."""
    try:
        chain.amended(chain.roster, amendment.encoded)
    except Refused as refusal:
        raise InputError(str(refusal)) from None
    home.refusal_file.unlink(missing_ok=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        with replacing(home.amendment_file, durable=False) as draft:
            draft.write_bytes(amendment.encoded)
        log.info("asking the members, who agree at the end of a round")
        _wait_for(home, amendment.number)
    except KeyboardInterrupt:
        raise Halt(f"the amendment is withdrawn; {_MAY_PASS}") from None
    finally:
        home.amendment_file.unlink(missing_ok=True)
        home.refusal_file.unlink(missing_ok=True)
    chain = _chain(home)
    if (agreed := chain.amendments.agreed[amendment.number - 1].amendment) != amendment:
        raise Halt(f"the members agreed on an earlier request instead ({agreed.text}); give this one again")
    return chain


def _wait_for(home: Home, number: int) -> None:
    advice = None
    while True:
        status = read_status(home.folder)
        if status.amendments and status.amendments[-1].number >= number:
            return
        if home.refusal_file.exists():
            raise InputError(home.refusal_file.read_text(encoding="utf-8"))
        if not status.running:
            raise Halt(f"the node has stopped before the members agreed; {_MAY_PASS}")
        if status.advice and status.advice != advice and (status.stuck or not status.round):
            log.warning("no round is ending: %s", advice := status.advice)
        time.sleep(POLL_EVERY)


def _chain(home: Home) -> Chain:
    with read_only_ledger(home) as ledger:
        if (genesis := ledger.genesis()) is None:
            raise InputError(f"the node in {home.folder} has not entered a swarm yet")
        return ledger.chain(genesis)
