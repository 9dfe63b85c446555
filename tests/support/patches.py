"""Faults to give a real node: `nodes.start(..., patch=fast_clock)`, or a `partial` with JSON arguments.

Each runs in the node's process before the command does. Each imports what it changes, since the order of
imports matters to some.
"""

import asyncio
import ctypes
import fcntl
import importlib
import json
import os
import re
import resource
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path


def _around_each_job(wrapper):
    from dgrpo.node.daemon.worker import Worker

    run = Worker.run
    Worker.run = lambda self, *given, **named: run(self, wrapper, *given, **named)


def slow_jobs(times, only=""):
    """Make the jobs whose names contain `only` take that many times their CPU time."""

    def slowly(job, *given, **named):
        wall, cpu = time.monotonic(), time.thread_time()
        done = job(*given, **named)
        if job.__name__ != "build_trainer" and only in job.__name__:
            time.sleep(max(0, wall + times * (time.thread_time() - cpu) - time.monotonic()))
            # A job that times itself must count the sleep too, or the node would not know that it is slow.
            if job.__name__ in ("_sample", "_compute"):
                return replace(done, seconds=time.monotonic() - wall)
            if job.__name__ == "_time_sampling":
                return time.monotonic() - wall
        return done

    _around_each_job(slowly)


def timed_jobs():
    """Print each job's name, start, end and CPU time."""

    def timed(job, *given, **named):
        began, cpu = time.monotonic(), time.thread_time()
        done = job(*given, **named)
        figures = [job.__name__, began, time.monotonic(), time.thread_time() - cpu]
        print("job", json.dumps(figures), flush=True)
        return done

    _around_each_job(timed)


def timed_jobs_in_turn(lock):
    """Time the jobs, and run none while another process with this lock does. Each gives its memory back."""

    def in_turn(job, *given, **named):
        with Path(lock).open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            done = job(*given, **named)
            ctypes.CDLL(None).malloc_trim(0)
        return done

    _around_each_job(in_turn)
    timed_jobs()


def slow_evaluation(seconds):
    """Make each held-out completion take that much longer."""
    from dgrpo.node.round.trainer import Trainer

    sample = Trainer.sample

    def slowly(self, rows, seeds):
        time.sleep(seconds * len(rows) * (rows[0] in self.dataset.held_out))
        return sample(self, rows, seeds)

    Trainer.sample = slowly


def evaluation_waits(while_exists):
    """Hold up each held-out measurement for as long as a file exists."""

    def waiting(job, *given, **named):
        while job.__name__ == "advance" and Path(while_exists).exists():
            time.sleep(0.05)
        return job(*given, **named)

    _around_each_job(waiting)


def stuck_in_first_update():
    from dgrpo.node.daemon import replica

    replica.apply_commit = lambda *_: threading.Event().wait()


def trains_up_to(gate):
    """Sample no round after the one whose number is in this file, but go on answering peers."""
    from dgrpo.node.daemon.replica import Replica
    from dgrpo.node.protocol.jobs import Sample

    do = Replica.do

    def is_held(job):
        return isinstance(job, Sample) and job.chain.height.round > int(Path(gate).read_text() or 0)

    async def when_allowed(self, job):
        while is_held(job):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return await do(self, job)

    Replica.do = when_allowed


def updates_wait(seconds, while_exists=""):
    """Make each update wait that long, and for as long as that file exists."""
    from dgrpo.node.daemon import replica

    apply_commit = replica.apply_commit

    def after_waiting(*given):
        time.sleep(seconds)
        while while_exists and Path(while_exists).exists():
            time.sleep(0.1)
        return apply_commit(*given)

    replica.apply_commit = after_waiting


def reward_hangs(once_exists):
    """Make the reward hang once that file exists, which the node notices after two seconds."""
    from dgrpo.node.round import reward_watch
    from dgrpo.node.tasks.arithmetic import Arithmetic

    reward, reward_watch.HUNG_SECONDS = Arithmetic.reward, 2.0

    def hanging(*given):
        if Path(once_exists).exists():
            threading.Event().wait()
        return reward(*given)

    Arithmetic.reward = hanging


def reward_backtracks():
    """Make the reward keep the interpreter's lock for ever, which the node puts up with only briefly."""
    from dgrpo.node.daemon import freezing
    from dgrpo.node.tasks.arithmetic import Arithmetic

    def backtracking(*_):
        return re.match(r"(a+)+b", "a" * 100)

    Arithmetic.reward, freezing.FROZEN_SECONDS, freezing.REARM_EVERY = backtracking, 2.0, 0.1


def attacks_only_alone():
    """Sample honestly until the whole round is this member's share, and then poison every other slot."""
    from dgrpo.node.round.hooks import HONEST, AttackHooks

    attack = AttackHooks.completions

    def completions(self, trainer, share):
        sampled = HONEST.completions(trainer, share)
        if len(share) == trainer.manifest.slots:
            # Not all, since equal rewards teach nothing.
            sampled[::2] = attack(self, trainer, share)[::2]
            # Or it would take the CPU from a member that is loading.
            time.sleep(0.5)
        return sampled

    AttackHooks.completions = completions


def drips(once_exists):
    """Once that file exists: fall silent, claim to have pruned, and drip a snapshot of invented chunks."""
    from dgrpo.node.daemon.links import Links
    from dgrpo.node.net import rpc
    from dgrpo.node.protocol.sync.service import Responder
    from dgrpo.proto.v1 import swarm_pb2 as pb

    push, answer, whole_request, invented = Links.push, Responder.answer, rpc._whole_request, b"drip" * 7

    def lie(self, caller, request):
        reply = answer(self, caller, request)
        if Path(once_exists).exists() and isinstance(reply, pb.PullReply):
            del reply.messages[:], reply.commits[:]
            reply.first_round = reply.round
        if Path(once_exists).exists() and isinstance(reply, pb.OfferReply):
            reply.snapshot.chunks[:] = [invented + b"%4d" % at for at in range(len(reply.snapshot.chunks))]
        return reply

    async def dawdle(context):
        if invented in (request := await whole_request(context)):
            await asyncio.sleep(0.9 * rpc.CALL_TIMEOUT)
        return request

    Links.push = lambda *given: Path(once_exists).exists() or push(*given)
    Responder.answer, rpc._whole_request = lie, dawdle


def computes_sums(always):
    """Compute every sum that is lacking, or none that can be fetched. Otherwise the clock decides."""
    from dgrpo.node.protocol.round.sums import Sums

    if always:
        Sums._begin = lambda *_: None
    else:
        Sums._is_quicker_to_compute = lambda *_: False


def fast_clock():
    now = time.time
    time.time = lambda: now() + 600


def full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))


def killed_while_saving(round_number):
    """Die with that round's checkpoint half written."""
    import safetensors.torch

    save_file = safetensors.torch.save_file

    def save(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if metadata["round"] == str(round_number):
            os.truncate(path, 10**6)
            os.kill(os.getpid(), signal.SIGKILL)

    safetensors.torch.save_file = save


def corrupt_chunks():
    """Serve zeros in place of every chunk of a snapshot or anchor."""
    from dgrpo.node.store.blob_store import BlobStore

    piece = BlobStore.piece
    BlobStore.piece = lambda *given: bytes(len(piece(*given)))


def soon_starved():
    """Give up after a second on rounds that no peer serves."""
    from dgrpo.node.protocol.sync import discovery

    discovery.STARVED_SECONDS = 1


def first_download_fails():
    from dgrpo.node.daemon.transfer import Transfer

    run = Transfer.to_file

    def with_no_peers(self, path, _):
        Transfer.to_file = run
        return run(self, path, {})

    Transfer.to_file = with_no_peers


def serves_no_old_anchor():
    """Keep every anchor for `replay`, but serve only those that a node with the default retention has."""
    from dgrpo.node.daemon import replica

    prune = replica.prune

    def prune_and_hide(ledger, blob_store, *others):
        prune(ledger, blob_store, *others)
        for each in ledger.sync_points()[2:]:
            blob_store.blobs.pop(each.file, None)

    replica.prune = prune_and_hide


def false_optimiser_digest():
    from dgrpo.node.daemon import replica

    true = replica.ModelState
    replica.ModelState = lambda round_number, weights, *_: true(round_number, weights, bytes(32))


def small_caps():
    """Shrink what may grow up to a limit, so that a few hundred rounds reach every limit."""
    from dgrpo.node.metrics.sinks import event_files
    from dgrpo.node.store import metrics_file, sum_cache

    metrics_file.MAX_BYTES = 2**18
    event_files.FILE_BYTES, event_files.MAX_BYTES = 2**15, 2**17
    sum_cache.KEPT_BYTES = 2**24


def without_torch():
    sys.modules["torch"] = None


def vllm_on_cpu():
    from dgrpo.node.policy.sampling.vllm_engine import PREFERRED, REQUIRED

    # vLLM reads these on import, which the shim does before the node can set them.
    os.environ.update(PREFERRED | REQUIRED)
    importlib.import_module("support.vllm_cpu_shim").install()
