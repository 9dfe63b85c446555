"""A libp2p host with hivemind's DHT on it. Every workaround for hivemind lives here."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.dht.validation import DHTRecord, RecordValidatorBase
from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr
from hivemind.utils.serializer import MSGPackSerializer

from dgrpo.node.errors import Halt, InputError, first_line
from dgrpo.node.swarm.identity import PeerId

# Importing hivemind renames this level.
logging.addLevelName(logging.WARNING, "WARNING")
# It logs as errors what p2pd says on an ordinary shutdown. `Host.watch` reports a real failure.
logging.getLogger("hivemind").setLevel(logging.CRITICAL)

DIAL_TIMEOUT = 15.0
DHT_TIMEOUT = 10.0
# p2pd competes for the processor with the torch of every node on the machine.
STARTUP_TIMEOUT = 60.0

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# Given a value and its expiry: the key that it may be stored under, if any.
RecordRule = Callable[[bytes, float], bytes | None]


class Unreachable(Exception):
    """A peer cannot be reached just now."""


class Host:
    def __init__(self, p2p: P2P, dht: DHTNode) -> None:
        self._p2p = p2p
        self._dht = dht

    async def addresses(self) -> list[str]:
        visible = [
            str(each).rpartition("/p2p/")[0] for each in await self._p2p.get_visible_maddrs(latest=True)
        ]
        return sorted(visible, key=lambda address: address.startswith(("/ip4/127.", "/ip6/::1/")))

    async def dial(self, peer: PeerId, addresses: Sequence[str]) -> None:
        """Connect, and meet the peer in the DHT. hivemind's own bootstrap gives up at the first failure."""
        try:
            async with asyncio.timeout(DIAL_TIMEOUT):
                await self._p2p._client.connect(
                    PeerID.from_base58(peer), [Multiaddr(each) for each in addresses]
                )
        except (ControlFailure, OSError, ValueError, LookupError):
            raise Unreachable(f"no answer at {', '.join(addresses)}") from None
        # Without `validate`, which would compare the two machines' clocks.
        await self._dht.protocol.call_ping(PeerID.from_base58(peer))

    async def open_stream(self, peer: PeerId, protocol: str) -> Stream:
        try:
            async with asyncio.timeout(DIAL_TIMEOUT):
                _, reader, writer = await self._p2p.call_binary_stream_handler(
                    PeerID.from_base58(peer), protocol
                )
        except (ControlFailure, OSError, EOFError):
            raise Unreachable("it does not answer") from None
        return reader, writer

    async def accept_streams(
        self, protocol: str, handler: Callable[[PeerId, Stream], Awaitable[None]]
    ) -> None:
        async def accept(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await handler(info.peer_id.to_base58(), (reader, writer))

        await self._p2p.add_binary_stream_handler(protocol, accept)

    async def put(self, key: bytes, value: bytes, expires: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DHT_TIMEOUT):
                await self._dht.store(key, value, expires)

    async def get(self, key: bytes) -> bytes | None:
        try:
            async with asyncio.timeout(DHT_TIMEOUT):
                found = await self._dht.get(key, latest=True)
        except TimeoutError:
            return None
        return found.value if found and isinstance(found.value, bytes) else None

    async def watch(self) -> None:
        """Raises when p2pd dies, which `P2P.is_alive` does not notice."""
        code = await self._p2p._child.wait()
        raise Halt(f"the libp2p daemon (p2pd) ended with status {code}; start the node again")


@asynccontextmanager
async def open_host(key_file: Path, listen: Sequence[str], rule: RecordRule) -> AsyncIterator[Host]:
    try:
        with _out_of_reach_of_ctrl_c():
            p2p = await P2P.create(
                host_maddrs=[str(Multiaddr(address)) for address in listen],
                identity_path=str(key_file),
                # That check rejects Ed25519 keys, and starts a second daemon that maps ports.
                check_if_identity_free=False,
                # These would contact hosts that the user did not name.
                auto_nat=False,
                nat_port_map=False,
                use_ipfs=False,
                use_relay=False,
                # Peers are found through hivemind's DHT, so libp2p's own serves nobody.
                dht_mode="client",
                startup_timeout=STARTUP_TIMEOUT,
            )
    except (P2PDaemonError, ValueError, LookupError) as error:
        raise InputError(f"cannot listen on {', '.join(listen)}: {first_line(error)}") from None
    try:
        p2p._client.control._pending_calls = _UnfinishedCalls()
        dht = await DHTNode.create(p2p=p2p, record_validator=_Validator(rule))
        # An empty dictionary never meets the validator, and with a far expiry it would hide the real record.
        dht.protocol._validate_dictionary = lambda *_: False
        yield Host(p2p, dht)
    finally:
        await p2p.shutdown()


def _out_of_reach_of_ctrl_c() -> AbstractContextManager[object]:
    """A terminal signals the whole process group, and a node needs p2pd to leave politely."""
    detached = partial(asyncio.create_subprocess_exec, start_new_session=True)
    return patch.object(asyncio.subprocess, "create_subprocess_exec", detached)


class _UnfinishedCalls(dict[Any, asyncio.Future[bytes]]):
    """A reply to a call that was just cancelled would otherwise kill the reader of all replies."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class _Validator(RecordValidatorBase):  # type: ignore[misc]
    """Without one, any peer can overwrite a record, or hang its readers with bytes that do not decode."""

    def __init__(self, rule: RecordRule) -> None:
        self._rule = rule

    def validate(self, record: DHTRecord) -> bool:
        try:
            value = MSGPackSerializer.loads(record.value)
        except Exception:
            # hivemind's extension types let a peer choose which decoder fails, and so with what.
            return False
        if not isinstance(value, bytes) or record.subkey != MSGPackSerializer.dumps(None):
            return False
        key = self._rule(value, record.expiration_time)
        return key is not None and DHTID.generate(source=key).to_bytes() == record.key
