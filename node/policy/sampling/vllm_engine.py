"""Runs vLLM in this process, beside the learner. Its seeded noise is the transformers sampler's.

Its completions are only drafts, since it rounds in its own way and its noise is an internal that may change.
It keeps a cache of a fixed size and never sleeps, so that a CPU can test all of it.
"""

import logging
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from math import nan
from pathlib import Path
from typing import Any

import torch

from dgrpo.node.errors import InputError, first_line
from dgrpo.node.policy.model.lora import save_adapters
from dgrpo.node.policy.model.model import Tokens
from dgrpo.node.policy.model.padding import padded_ids, write_trimmed
from dgrpo.node.policy.model.settings import if_memory_runs_out
from dgrpo.node.policy.sampling.sampler import Request, SampledTokens
from dgrpo.node.policy.training.learner import Learner
from dgrpo.node.scratch import scratch_folder
from dgrpo.node.swarm.manifest import Manifest

log = logging.getLogger(__name__)

# The learner hands over its tensors directly, so there must be no second process.
REQUIRED = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# Nothing is reported to vLLM's makers, listens beyond this machine or is printed among the JSON.
PREFERRED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # It warns of things that do not matter here, such as having no tokenizer.
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
LORA_RANKS = (8, 16, 32, 64, 128, 256)
ROWS = 64


class VllmEngine:
    """Drafts completions on the learner's present weights. A process can have only one."""

    def __init__(
        self, folder: Path, learner: Learner, manifest: Manifest, dtype: torch.dtype, longest: int
    ) -> None:
        """Starts vLLM for texts of up to `longest` tokens, counting a prompt and its completion."""
        if manifest.lora.rank and dtype == torch.float32 and learner.model.network.device.type == "cuda":
            raise InputError(
                "vLLM runs LoRA only in half precision; use --precision float16 or --engine transformers"
            )
        self._learner = learner
        self._model = learner.model
        self._sampling = manifest.sampling
        self._adapted = bool(manifest.lora.rank)
        folders = ExitStack()
        self._adapters = folders.enter_context(scratch_folder())
        weakref.finalize(self, folders.close)
        if padded_ids(folder, self._model):
            # vLLM must have the learner's vocabulary, both to sample from and to take its weights.
            padded, folder = folder, folders.enter_context(scratch_folder())
            write_trimmed(padded, self._model, folder)
        self._version = 0
        os.environ.update(PREFERRED | dict(os.environ) | REQUIRED)
        options = self._memory_options()
        if self._adapted:
            rank = min(each for each in LORA_RANKS if each >= manifest.lora.rank)
            options |= {"enable_lora": True, "max_lora_rank": rank}
        log.info("starting vLLM, which takes a minute or so")
        try:
            with self._running():
                from vllm import LLM

                self._llm = LLM(
                    str(folder),
                    dtype=str(dtype).removeprefix("torch."),
                    load_format="safetensors",
                    use_tqdm_on_load=False,
                    skip_tokenizer_init=True,
                    # Not the model's own defaults, such as a repetition penalty.
                    generation_config="vllm",
                    enable_prefix_caching=True,
                    max_model_len=longest,
                    max_num_seqs=ROWS,
                    **options,
                )
        except Exception as error:
            # It refuses models, devices and settings with errors of every type.
            raise InputError(
                f"vLLM cannot start: {first_line(error)}; --engine transformers does without it"
            ) from None

    def draft(self, requests: Sequence[Request], limits: Sequence[int]) -> list[SampledTokens]:
        """Returns a completion for each request, of at most that request's limit."""
        from vllm import SamplingParams

        # vLLM gives log-probabilities from before the temperature, or from after top-k, and ours lie between.
        scored = self._sampling.logprobs and self._sampling.temperature == 1
        # One request for each slot: the children of a request for several would get other seeds.
        settings = [
            SamplingParams(
                seed=request.seed,
                max_tokens=limit,
                temperature=self._sampling.temperature,
                top_k=self._sampling.top_k,
                top_p=self._sampling.top_p,
                ignore_eos=True,
                stop_token_ids=list(self._model.stop_tokens),
                detokenize=False,
                logprobs=0 if scored else None,
            )
            for request, limit in zip(requests, limits, strict=True)
        ]
        made = []
        for output in self.generate([each.prompt for each in requests], settings):
            tokens = tuple(output.token_ids)
            logprobs = (
                output.logprobs[at][token].logprob if scored else nan for at, token in enumerate(tokens)
            )
            made.append(SampledTokens(tokens, tuple(logprobs) if self._sampling.logprobs else ()))
        return made

    def generate(self, prompts: Sequence[Tokens], settings: Sequence[Any]) -> list[Any]:
        """Returns vLLM's own output for each prompt, on the learner's present weights."""
        from vllm.lora.request import LoRARequest

        with self._running():
            self._refresh()
            adapter = None
            if self._adapted and self._version:
                # Under an id that it has seen, vLLM would keep the old adapter.
                adapter = LoRARequest(str(self._version), self._version, str(self._adapters))
            inputs = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
            outputs = self._llm.generate(inputs, settings, lora_request=adapter, use_tqdm=False)
        return [output.outputs[0] for output in outputs]

    def _refresh(self) -> None:
        """Hands vLLM the learner's weights or adapters, if they have changed."""
        if self._version == self._learner.version:
            return
        if self._adapted:
            save_adapters(self._model.network, self._adapters)
        else:
            weights = iter(self._learner.weights().items())
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        # Or it would sample from the old weights' keys and values.
        self._llm.reset_prefix_cache()
        self._version = self._learner.version

    def _memory_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "kv_cache_memory_bytes": int(self._model.memory.vllm_cache * 1e9),
            # With a cache of a fixed size, this only has to pass vLLM's check that so much is free.
            "gpu_memory_utilization": 0.05,
        }
        if self._model.network.device.type != "cuda":
            options |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
        return options

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Sets torch up for vLLM, and restores the learner's settings afterwards.

        Some of vLLM's kernels have no deterministic form, and drafts need none.
        """
        deterministic, threads = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
        torch.use_deterministic_algorithms(False)
        # What the learner has freed is not vLLM's to use until torch gives it back.
        torch.cuda.empty_cache()
        advice = f"{self._model.memory.less('vllm_cache')}, or use --engine transformers"
        try:
            with if_memory_runs_out("running vLLM", advice), redirect_stdout(sys.stderr):
                yield
        finally:
            torch.use_deterministic_algorithms(deterministic)
            # It changes their number, on which the update's bits depend.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
