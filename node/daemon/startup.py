"""Finds out which swarm a node is in: the one in its home, the one it is invited to, or a new one."""

import asyncio
import itertools
import json
import logging
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, replace

from dgrpo.node.config.local import Local
from dgrpo.node.config.named_rewards import to_remember
from dgrpo.node.daemon.plan import DEFAULT_LISTEN, Plan
from dgrpo.node.daemon.transfer import Transfer
from dgrpo.node.daemon.worker import Worker, open_worker
from dgrpo.node.errors import InputError
from dgrpo.node.metrics.sinks.reporting import Reporter, reporting
from dgrpo.node.metrics.sinks.wandb_run import Run
from dgrpo.node.net.libp2p import Unreachable
from dgrpo.node.net.network import Network, open_network
from dgrpo.node.net.rpc import Denied, open_client
from dgrpo.node.policy.model.settings import Engine
from dgrpo.node.protocol.chain.rules import CURRENT, mismatch
from dgrpo.node.protocol.membership.genesis import Genesis, Origin, decode_genesis, make_genesis
from dgrpo.node.protocol.membership.invites import Invite
from dgrpo.node.protocol.messages.blobs import ORIGIN, PIECE_BYTES
from dgrpo.node.protocol.messages.wire import Refused, digest_of
from dgrpo.node.round.assembly import attack_to_run, build_trainer, founding_digests_of, require_same_files
from dgrpo.node.round.hooks import Hooks, hooks_for
from dgrpo.node.round.likeness import arithmetic_of, founding_trial, require_likeness, with_founders_threads
from dgrpo.node.round.prerequisites import held_out_faults, require_prerequisites, thread_faults
from dgrpo.node.round.resuming import starts_from_origin, stored_weights
from dgrpo.node.round.revisions import pin_revisions
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.store.blob_store import blob_of
from dgrpo.node.store.files import make_folder, sync
from dgrpo.node.store.home import Home, Remembered
from dgrpo.node.store.ledger import Ledger, open_ledger
from dgrpo.node.store.weights_file import largest_file
from dgrpo.node.swarm.identity import Key, short
from dgrpo.node.swarm.manifest import Manifest
from dgrpo.proto.v1 import swarm_pb2 as pb

log = logging.getLogger(__name__)

MAX_GENESIS_BYTES = 2**20
LONGEST_PAUSE = 10.0


@dataclass(frozen=True)
class Resources:
    """What a node has loaded and opened by the time that it can take part."""

    key: Key
    credential: bytes
    genesis: Genesis
    trainer: Trainer
    hooks: Hooks
    worker: Worker
    ledger: Ledger
    network: Network
    reporter: Reporter


async def enter_swarm(plan: Plan, stack: AsyncExitStack) -> Resources:
    """Load the model and open the network. The home is written late, so a failed start can be tried again."""
    home = plan.home
    ledger = stack.enter_context(open_ledger(home.ledger_file))
    worker = stack.enter_context(open_worker())
    stored = ledger.genesis()
    key = home.key() if stored else home.ensure_key(Key.generate())
    remembered = home.remembered() if stored else Remembered()
    credential = plan.invite.credential(key.peer_id) if plan.invite else bytes.fromhex(remembered.credential)
    known = remembered.addresses | (plan.invite.addresses if plan.invite else {})
    listen = plan.listen or remembered.listen or DEFAULT_LISTEN

    async def connect(swarm: bytes) -> Network:
        return await stack.enter_async_context(
            open_network(key, home.key_file, swarm, listen, known, plan.reach)
        )

    async def load(manifest: Manifest, genesis: Genesis | None = None) -> tuple[Trainer, Local]:
        plan.require_fit(manifest)
        local = (
            with_founders_threads(plan.local.with_revisions_of(genesis), genesis) if genesis else plan.local
        )
        amended_tokens = ledger.chain(stored).manifest.sampling.max_tokens if stored else 0
        try:
            local = await worker.run(pin_revisions, manifest, local)
            trainer = await worker.run(
                build_trainer, manifest, replace(local, engine=local.engine or Engine.AUTO), amended_tokens
            )
            if genesis:
                require_same_files(trainer, genesis.digests)
        except InputError:
            if genesis:
                await worker.run(require_prerequisites, genesis, local)
            raise
        if genesis:
            held_out = held_out_faults(genesis, local, trainer.dataset.eval_digest) if plan.evaluate else ()
            for fault in (*held_out, *thread_faults(genesis, local)):
                log.warning("%s", fault)
        return trainer, local

    if stored:
        genesis = stored
        trainer, local = await load(genesis.manifest, genesis)
        network = await connect(genesis.swarm)
    elif plan.invite:
        network = await connect(plan.invite.swarm)
        genesis = await _fetch_genesis(network, plan.invite, credential)
        _show_rules(genesis.manifest)
        trainer, local = await load(genesis.manifest, genesis)
    else:
        assert plan.founding, "a fresh home either joins or founds"
        trainer, local = await load(plan.founding)
        trial = await worker.run(founding_trial, trainer)
        digests = founding_digests_of(trainer)
        genesis = make_genesis(trainer.manifest, key.peer_id, digests, None, trial, local.revisions)
        local = with_founders_threads(local, genesis)
        network = await connect(genesis.swarm)
    if remembered.digests and remembered.digests != trainer.digests:
        raise InputError(f"{home.folder} trains another model than this one; give this one its own --home")
    log.info("the arithmetic is %s", arithmetic_of(trainer))
    if stored or plan.invite:
        await worker.run(require_likeness, trainer, genesis)
    hooks = hooks_for(attack_to_run(trainer, plan.attack), trainer.manifest)
    home.remember(
        data=plan.local.data,
        eval_data=plan.local.eval_data,
        rewards=to_remember(plan.local.rewards) or remembered.rewards,
        model=plan.local.model,
        threads=local.threads,
        defenses=plan.local.defenses,
        judge=plan.local.judge,
        digests=dict(trainer.digests),
        revisions=dict(local.revisions),
        precision=plan.local.precision,
        engine=plan.local.engine,
        memory=plan.local.memory,
        reach=plan.reach,
        retention=plan.retention,
        listen=network.host.listen,
        addresses=known,
        credential=credential.hex(),
    )
    if not stored:
        ledger.found(genesis)
    # Only now, since these files in a home whose ledger has no record mean that it was lost.
    home.keep_genesis(genesis)
    make_folder(home.weights_folder)
    # The last run may have been killed between a rename and its sync.
    sync(home.weights_folder)
    if genesis.origin and starts_from_origin(trainer, genesis):
        is_needed = not any(stored_weights(home, ledger.sync_points()))
        await _ensure_origin(network, genesis.origin, trainer, home, credential, is_needed=is_needed)
    reporter = stack.enter_context(_reporting(plan, genesis, key))
    return Resources(key, credential, genesis, trainer, hooks, worker, ledger, network, reporter)


def _reporting(plan: Plan, genesis: Genesis, key: Key) -> AbstractContextManager[Reporter]:
    """Open the sinks of the node's figures. Its swarm and key name one run, however often it starts."""
    swarm, name = genesis.swarm.hex()[:8], short(key.peer_id)
    run = Run(f"{swarm}-{name}", name, swarm, genesis.manifest, plan.home.folder)
    return reporting(plan.home.tensorboard_folder if plan.tensorboard else None, run if plan.wandb else None)


def _show_rules(manifest: Manifest) -> None:
    """Log the main rules, since the founder wrote them and joining is consent to them."""
    rules = manifest.flat()
    shown = ("model.name", "task.name", "task.data", "defenses", "arithmetic", "slack", "admission", "drills")
    log.info("this swarm has %s", ", ".join(f"{key} = {json.dumps(rules[key]):.100}" for key in shown))


async def _ensure_origin(
    network: Network, origin: Origin, trainer: Trainer, home: Home, credential: bytes, *, is_needed: bool
) -> None:
    """Fetch a fork's first weights if they are missing or damaged. With later ones here, try only once."""
    path = home.weights_folder / ORIGIN
    if path.exists() and await asyncio.to_thread(blob_of, path) == origin.weights:
        return
    if origin.weights.size > largest_file(trainer.learner.weights()):
        raise InputError("the weights that this swarm was forked from do not fit its model")
    log.info(
        "fetching the weights of round %d of swarm %.8s, where this one began",
        origin.round,
        origin.swarm.hex(),
    )
    transfer = Transfer(origin.weights, credential, lambda *_: None)
    async with AsyncExitStack() as stack:
        clients = {
            peer: await stack.enter_async_context(open_client(network.tunnel, peer, 2 * PIECE_BYTES))
            for peer in list(network.directory.known)
        }
        while not await transfer.to_file(path, clients):
            lost = f"{path} is missing or damaged, and no peer gives it"
            if not is_needed:
                log.warning("%s; `replay` and nodes that join from round 0 need it", lost)
                return
            if not clients:
                raise InputError(f"{lost}; restore it from a backup, or fork the old home again")
            log.warning(
                "%s have come from %s; trying again", transfer.progress(), ", ".join(map(short, clients))
            )
            await asyncio.sleep(LONGEST_PAUSE)


async def _fetch_genesis(network: Network, invite: Invite, credential: bytes) -> Genesis:
    """Ask the invite's peers in turn for the founding record. Only its maker, or all of them, can refuse."""
    request = pb.HelloRequest(
        swarm=invite.swarm, credential=pb.Credential.FromString(credential), rules=CURRENT.version
    )
    refusers = set()
    for attempt, peer in enumerate(itertools.cycle(invite.addresses), start=1):
        try:
            async with open_client(network.tunnel, peer, MAX_GENESIS_BYTES) as client:
                reply = await client.hello(request)
        except Unreachable as error:
            trouble = f"cannot reach {short(peer)}: {error}"
        except (Denied, Refused) as error:
            trouble = f"refused by {short(peer)}: {error}"
            refusers.add(peer)
        else:
            if digest_of(reply.genesis) != invite.swarm:
                trouble = f"{short(peer)} sent the founding record of another swarm than the invite's"
            elif cause := mismatch(reply.rules):
                trouble = f"cannot join {short(peer)}: {cause}"
            else:
                return decode_genesis(reply.genesis)
            refusers.add(peer)
        if invite.ticket.inviter in refusers or refusers == invite.addresses.keys():
            raise InputError(trouble)
        log.warning(
            "%s; trying again. Check that it runs and can be dialled, or ask for a fresh invite", trouble
        )
        await asyncio.sleep(min(attempt, LONGEST_PAUSE))
    raise AssertionError("an invite has an address")
