"""Checks that this node can listen, be dialled, and dial the peers that its invite or home names."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from dgrpo.node.daemon.plan import DEFAULT_LISTEN
from dgrpo.node.daemon.startup import MAX_GENESIS_BYTES
from dgrpo.node.daemon.status import CONNECTED
from dgrpo.node.doctor.examined_node import ExaminedNode
from dgrpo.node.doctor.results import CheckResult, Record, failure, ok, skipped, warning
from dgrpo.node.net.addresses import (
    CIRCUIT,
    is_loopback,
    is_public,
    is_widely_reachable,
    relayed_address,
    split_relay,
)
from dgrpo.node.net.directory import Directory
from dgrpo.node.net.libp2p import Host, Unreachable, open_host
from dgrpo.node.net.ports import require_free, supported
from dgrpo.node.net.rpc import Denied, open_client
from dgrpo.node.net.tunnel import open_tunnel
from dgrpo.node.protocol.chain.rules import CURRENT, mismatch
from dgrpo.node.protocol.membership.genesis import Genesis, decode_genesis
from dgrpo.node.protocol.membership.invites import Invite
from dgrpo.node.protocol.messages.amendment import decode_amendment
from dgrpo.node.protocol.messages.wire import Refused, digest_of
from dgrpo.node.store.home import Home
from dgrpo.node.store.local import Reach
from dgrpo.node.swarm.identity import Key, PeerId, short
from dgrpo.proto.v1 import swarm_pb2 as pb

Addresses = Mapping[PeerId, Sequence[str]]

BE_REACHABLE = "--port-map, --announce or --relay"


class Hello(NamedTuple):
    """What a member tells a joiner."""

    genesis: Genesis
    amended: Mapping[str, Any]


def check_port(node: ExaminedNode) -> CheckResult:
    listen = supported(_listen(node))
    if node.running and not node.plan.listen:
        return ok("port", f"the running node holds {', '.join(listen)}")
    require_free([each for each in listen if not (node.running and each in _remembered_listen(node))])
    return ok("port", f"can listen on {', '.join(listen)}".replace("/tcp/0", "/tcp/0 (any free port)"))


async def check_connections(node: ExaminedNode, record: Record) -> Hello | None:
    """Check p2pd, the addresses, relays, peers and invite. Return a member's hello, if one answers.

    The libp2p host used here maps no port, takes no place at a relay and stays out of the DHT. So peers soon
    forget it, and it learns of no host that the user did not name.
    """
    plan, used_home = node.plan, node.used_home
    # A peer would take a member's key for that member. A joiner's key is used, since an allowlist names it.
    own_key = not (used_home or node.running or node.home_error) and plan.home.key_file.exists()
    # Port 0 leaves the node's own port free.
    listen = [re.sub(r"/(tcp|udp)/\d+", r"/\1/0", each) for each in _listen(node)]
    with TemporaryDirectory() as folder:
        key_home = plan.home if own_key else Home(Path(folder))
        key = key_home.ensure_key(Key.generate())
        async with open_host(key_home.key_file, listen, lambda *_: None, Reach()) as host:
            record(ok("p2pd", "the libp2p daemon starts"))
            relays = {peer: [address] for peer, address in map(split_relay, plan.reach.relays)}
            peers = _named_peers(node)
            silent = await _find_silent(host, {**relays, **peers})
            relayed = [relayed_address(peer, relays[peer][0]) for peer in relays if peer not in silent]
            # A node also takes a place at any relay that a member uses.
            relayed += [
                each for peer in peers if peer not in silent for each in peers[peer] if each.endswith(CIRCUIT)
            ]
            record(_check_addresses(node, [*relayed, *await host.addresses()]))
            if relays:
                record(
                    _check_answers(
                        "relays", relays, silent, "check that `dgrpo-node relay` runs at that --relay"
                    )
                )
            if used_home and used_home.status:
                # A peer behind a router cannot be dialled, but may have dialled the running node.
                silent -= {each.peer_id for each in used_home.status.peers if each.link == CONNECTED}
            record(_check_peers(node, peers, silent))
            if (
                plan.invite
                and not used_home
                and (answering := [each for each in peers if each not in silent])
            ):
                result, told = await _check_invite(host, key, plan.invite, answering, own_key)
                record(result)
                return told
    return None


def _remembered_listen(node: ExaminedNode) -> list[str]:
    return node.used_home.remembered.listen if node.used_home else []


def _listen(node: ExaminedNode) -> Sequence[str]:
    return node.plan.listen or _remembered_listen(node) or DEFAULT_LISTEN


def _named_peers(node: ExaminedNode) -> Addresses:
    named = dict(node.plan.invite.addresses) if node.plan.invite else {}
    if used_home := node.used_home:
        named = {
            each: used_home.remembered.addresses.get(each, []) for each in used_home.roster.members
        } | named
        named.pop(used_home.me, None)
    return named


async def _find_silent(host: Host, peers: Addresses) -> set[PeerId]:
    """Dial the peers, and return those that do not complete libp2p's handshake."""

    async def answers(peer: PeerId) -> bool:
        try:
            await host.connect(peer, peers[peer])
        except Unreachable:
            return False
        return True

    heard = await asyncio.gather(*map(answers, peers))
    return {peer for peer, answered in zip(peers, heard, strict=True) if not answered}


def _check_addresses(node: ExaminedNode, found: Sequence[str]) -> CheckResult:
    reach, status = node.plan.reach, node.used_home and node.used_home.status
    addresses = list(dict.fromkeys([*reach.announce, *(status.addresses if status else found)]))
    public = [each for each in addresses if is_public(each)]
    if any(is_widely_reachable(each) or each in reach.announce for each in public):
        detail = f"public, at {_hosts(public)}; only a peer can tell whether a firewall lets calls in"
        return ok("addresses", detail, addresses=addresses)
    if reach.port_map and not status:
        return skipped("addresses", "only a running node asks the router for a port, so check again then")
    if all(map(is_loopback, addresses)):
        detail = "loopback only, so no other machine can dial this node"
        remedy = (
            f"for other machines, use --listen {DEFAULT_LISTEN[0]}, and beyond this network {BE_REACHABLE}"
        )
    elif public:
        detail = f"public only on IPv6 ({_hosts(public)}), which many peers lack and most routers block"
        remedy = f"to be reached over IPv4 too, start with {BE_REACHABLE}"
    else:
        detail = f"private ({_hosts(addresses)}), so only this network can dial this node"
        remedy = f"to be reached from outside, start with {BE_REACHABLE}"
    return warning("addresses", detail, remedy, addresses=addresses)


def _hosts(addresses: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(each.split("/")[2] for each in addresses))


def _check_peers(node: ExaminedNode, peers: Addresses, silent: set[PeerId]) -> CheckResult:
    if not peers:
        return skipped("peers", "this swarm has no other member yet")
    remedy = f"ask whether their nodes run; one behind a router needs {BE_REACHABLE}"
    return _check_answers(
        "peers", peers, silent, f"{remedy}, and one that has moved can send an invite for --join"
    )


def _check_answers(check: str, named: Addresses, silent: set[PeerId], remedy: str) -> CheckResult:
    figures = {"answering": [each for each in named if each not in silent]}
    figures["silent"] = absent = [each for each in named if each in silent]
    detail = f"{len(named) - len(absent)} of {len(named)} can be reached"
    if not absent:
        return ok(check, detail, **figures)
    tried = "; ".join(f"{short(each)} at {', '.join(named[each]) or 'no known address'}" for each in absent)
    verdict = warning if figures["answering"] else failure
    return verdict(check, f"{detail}; no answer from {tried}", remedy, **figures)


async def _check_invite(
    host: Host, key: Key, invite: Invite, peers: Sequence[PeerId], own_key: bool
) -> tuple[CheckResult, Hello | None]:
    """Ask the peers for the founding record. That does not use the invite up, as a join in a block does."""
    credential = pb.Credential.FromString(invite.credential(key.peer_id))
    request, causes = pb.HelloRequest(swarm=invite.swarm, credential=credential, rules=CURRENT.version), []
    is_other_release = False
    async with open_tunnel(host, Directory(host, key, invite.swarm, {}, Reach())) as tunnel:
        for peer in peers:
            try:
                async with open_client(tunnel, peer, MAX_GENESIS_BYTES) as client:
                    reply = await client.hello(request)
                amended = decode_amendment(reply.amended).settings if reply.amended else {}
            except (Unreachable, Denied, Refused) as error:
                causes.append(f"{short(peer)}: {error}")
                continue
            if cause := mismatch(reply.rules):
                is_other_release |= not causes
                causes.append(f"{short(peer)}: {cause}")
                continue
            if digest_of(reply.genesis) == invite.swarm:
                detail = f"{short(peer)} would admit this node; the invite is not used up by asking"
                return ok("invite", detail), Hello(decode_genesis(reply.genesis), amended)
            causes.append(f"{short(peer)}: it sent another swarm's founding record")
    detail, remedy = (
        f"not admitted by {causes[0]}",
        "ask for a new `dgrpo-node invite`, and give that to --join",
    )
    if "allowlist" in causes[0]:
        remedy = "give the --home whose key is on the swarm's allowlist, since no invite adds a key to it"
        if not own_key:
            detail = "this swarm admits by allowlist, and this home has no key of its own to show"
    elif is_other_release:
        detail, remedy = detail.partition("; ")[0], "install the same release of dgrpo as the founder"
    return failure("invite", detail, remedy), None
