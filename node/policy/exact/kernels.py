"""Chooses a device's kernels: the fastest set that gives the known answers.

A CPU's fused kernels multiply 16-bit integers with 32-bit sums, CUDA's use float16 tensor cores with float32
sums, and the plain ones use float32.

The host waits for a device once for each sampled step, or twice with log-probabilities, and once for each
optimiser step. It also waits once for each 256 tokens of a micro-batch, and again for a KL term or GSPO's
later updates. A mixture of experts waits in every layer.
"""

import logging
import os
from functools import cache

import torch

from dgrpo.node.errors import InputError, first_line
from dgrpo.node.policy.exact.known_answers import first_wrong
from dgrpo.node.policy.exact.plain import Kernels
from dgrpo.node.policy.model.settings import lacked_memory

log = logging.getLogger(__name__)

SETTING = "DGRPO_KERNELS"


def kernels_for(device: torch.device) -> Kernels:
    """Returns the device's kernels, once they have given the known answers.

    `DGRPO_KERNELS` may name a set.
    """
    wanted = os.environ.get(SETTING) or "auto"
    if wanted not in ("auto", "fused", "plain"):
        raise InputError(f"{SETTING} is {wanted!r:.40}; use auto, fused or plain")
    return _tried(device, wanted)


@cache
def _tried(device: torch.device, wanted: str) -> Kernels:
    if wanted == "fused" or (wanted == "auto" and device.type != "mps"):
        try:
            fused = _fused(device)
            if not (wrong := first_wrong(fused)):
                return fused
            cause = f"`{wrong}` gives a wrong answer"
        except Exception as error:
            # A compiler or a driver may fail with an error of any type.
            if lacked_memory(error):
                raise
            cause = first_line(error)
        if wanted == "fused":
            raise InputError(f"{SETTING}=fused, but the fused kernels do not work on {device}: {cause}")
        log.warning(
            "the fused kernels do not work on %s (%s), so the slower plain ones are used", device, cause
        )
    if wrong := first_wrong(plain := Kernels(device)):
        remedy = "try another release of torch" if device.type == "cpu" else "use --device cpu"
        raise InputError(
            f"{device} cannot compute in exact arithmetic: `{wrong}` gives a wrong answer; {remedy}"
        )
    return plain


def _fused(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from dgrpo.node.policy.exact.cuda.kernels import CudaKernels

        return CudaKernels(device)
    if device.type != "cpu":
        raise InputError("there are none for it")
    from dgrpo.node.policy.exact.cpu.kernels import CpuKernels

    return CpuKernels(device)
