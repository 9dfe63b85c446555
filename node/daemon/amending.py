"""Asks the members for the amendment that `set`, `stop` or `remove` has left in the founder's home."""

import asyncio

from dgrpo.node.daemon.driver import Driver
from dgrpo.node.daemon.monitor import WRITE_EVERY
from dgrpo.node.daemon.startup import Resources
from dgrpo.node.errors import InputError
from dgrpo.node.protocol.events import Amend
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.wire import Refused
from dgrpo.node.round.amending import require_room
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import Home, read_stored


async def ask_for_amendments(home: Home, node: Resources, inbox: Inbox, driver: Driver) -> None:
    """Repeat the request until a block holds it or the command withdraws it."""
    checked: Amendment | None = None
    while True:
        await asyncio.sleep(WRITE_EVERY)
        try:
            amendment = read_stored(home.amendment_file, Amendment)
            if amendment is None or amendment.number < inbox.chain.amendments.next_number:
                continue
            inbox.chain.amended(inbox.chain.roster, amendment.encoded)
            if amendment != checked and amendment.settings:
                # Only a node has the tokenizer and the rows, and every member would end on this error.
                manifest = inbox.chain.manifest.changed(amendment.settings)
                await node.worker.run(require_room, node.trainer, manifest)
        except (InputError, Refused) as error:
            home.amendment_file.unlink(missing_ok=True)
            with replacing(home.refusal_file, durable=False) as draft:
                draft.write_text(str(error), encoding="utf-8")
            continue
        if amendment == checked:
            driver.step(Amend(amendment))
        # It is read again first, since it may have been withdrawn during the check.
        checked = amendment
