"""Checks that a model can be had and finds its size, without fetching or loading its weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from dgrpo.node.config.local import Local
from dgrpo.node.data.hub_requests import from_hub
from dgrpo.node.doctor.examined_node import ExaminedNode
from dgrpo.node.doctor.results import Record, format_bytes, ok
from dgrpo.node.errors import InputError, first_line
from dgrpo.node.judging.loading import TINY_JUDGE, TINY_JUDGE_FOLDER
from dgrpo.node.policy.exact.coverage import uncovered_part
from dgrpo.node.policy.exact.transformer import activation_bytes
from dgrpo.node.policy.model.lora import add_adapters
from dgrpo.node.policy.model.source import EMBEDDED, local_folder, require_hub_name
from dgrpo.node.swarm.manifest import Manifest

# A peer may have named the model, and even an empty layer takes time to build.
MAX_LAYERS = 1000
_NO_SAFETENSORS = "has no .safetensors file, and weights in other formats are never loaded"


@dataclass(frozen=True)
class ModelInfo:
    """A model's parameter counts, and the dimensions that its memory grows with."""

    config: PreTrainedConfig
    parameters: int
    trained: int
    # The parameters of the linear layers, leaving out adapters and the head.
    linear: int
    stored_type: torch.dtype
    layers: int
    width: int
    vocabulary: int
    # How many numbers one token adds to the key-value cache.
    cached: int
    # The bytes that a layer keeps of one token in exact arithmetic, or None if the model would be native.
    exact_activations: int | None
    # The bytes of weights that are not on this machine yet.
    download: int = 0


def find_policy(node: ExaminedNode, manifest: Manifest, record: Record) -> ModelInfo:
    """Check that the model to train can be had, and return its size."""
    local = node.plan.local
    name = local.model or manifest.model.name
    revision = (local.with_revisions_of(node.genesis) if node.genesis else local).revisions.get(name)
    config, where, download = _locate(name, EMBEDDED, revision, own=bool(local.model or node.plan.founding))
    model = replace(measure(config, manifest), download=download)
    fetching = f", with {format_bytes(download)} to fetch" if download else ""
    detail = f"{name} is {where}{fetching}; {model.parameters / 1e6:,.1f} million parameters"
    detail += f", of which LoRA trains {model.trained / 1e6:,.2f}" if manifest.lora.rank else ""
    record(ok("model", detail, parameters=model.parameters, trained=model.trained))
    return model


def find_judge(local: Local, manifest: Manifest, record: Record) -> ModelInfo | None:
    """Check that the judge's model can be had, and return its size, if the node would load one."""
    own_choice = local.defenses if manifest.heterogeneous else None
    if "judge" not in (manifest.defenses if own_choice is None else own_choice) or local.judge.url:
        return None
    name = local.judge.model or manifest.judge.model
    config, where, _ = _locate(name, EMBEDDED | {TINY_JUDGE: TINY_JUDGE_FOLDER}, own=bool(local.judge.model))
    judge = measure(config)
    record(ok("judge", f"{name} is {where}", parameters=judge.parameters))
    return judge


def measure(config: PreTrainedConfig, manifest: Manifest | None = None) -> ModelInfo:
    """Return the size of a model as the manifest would train it, by building it on the meta device."""
    stored_type, text = config.dtype, config.get_text_config()
    if text.num_hidden_layers > MAX_LAYERS:
        raise InputError(f"the model has {text.num_hidden_layers:,} layers; the limit is {MAX_LAYERS:,}")
    with torch.device("meta"):
        try:
            network: Any = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        except ValueError as error:
            raise InputError(f"it is not a causal language model: {first_line(error)}") from None
        parameters, head = network.num_parameters(), network.get_output_embeddings()
        linear = [each for each in network.modules() if type(each) is torch.nn.Linear and each is not head]
        if manifest and manifest.lora.rank:
            add_adapters(network, manifest.lora)
    is_exact = manifest and manifest.allows_exact and not uncovered_part(network)
    heads = getattr(text, "num_attention_heads", 1)
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return ModelInfo(
        config=config,
        parameters=parameters,
        trained=network.num_parameters(only_trainable=True),
        linear=sum(each.weight.numel() for each in linear),
        stored_type=stored_type if isinstance(stored_type, torch.dtype) else torch.float32,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        vocabulary=text.vocab_size,
        cached=2 * text.num_hidden_layers * key_heads * head_width,
        exact_activations=activation_bytes(text) if is_exact else None,
    )


def _locate(
    name: str, embedded: dict[str, Path], revision: str | None = None, *, own: bool
) -> tuple[PreTrainedConfig, str, int]:
    """Return a model's config, its place, and bytes to fetch. Only the user's `own` name may be a path."""
    if name in embedded:
        return _read_folder(embedded[name]), "embedded", 0
    if own and (folder := local_folder(name)):
        return _read_folder(folder), "a local folder", 0
    require_hub_name(name)
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(cached, str) and _has_every_shard(Path(cached).parent):
        return _read_folder(Path(cached).parent), "in the hub's cache", 0
    # In the hub's cache, a config without weights would pass for a whole model when offline.
    with TemporaryDirectory() as cache:
        config_file = Path(
            from_hub(
                f"model {name}",
                lambda: hf_hub_download(name, "config.json", revision=revision, cache_dir=cache),
            )
        )
        weights = from_hub(
            f"model {name}",
            lambda: snapshot_download(
                name,
                revision=revision,
                allow_patterns=["*.safetensors"],
                ignore_patterns=["*/*"],
                dry_run=True,
            ),
        )
        if not weights:
            raise InputError(f"{name} {_NO_SAFETENSORS}")
        download = sum(each.file_size or 0 for each in weights if each.will_download)
        return _read_config(config_file.parent), "on the hub", download


def _has_every_shard(folder: Path) -> bool:
    """Return whether the folder has all its shards, named like model-00001-of-00004.safetensors."""
    shards = list(folder.glob("*.safetensors"))
    return bool(shards) and all(
        int(each.stem.rpartition("-of-")[2]) <= len(shards) for each in folder.glob("*-of-?????.safetensors")
    )


def _read_folder(folder: Path) -> PreTrainedConfig:
    config = _read_config(folder)
    if not any(folder.glob("*.safetensors")):
        raise InputError(f"{folder} {_NO_SAFETENSORS}")
    return config


def _read_config(folder: Path) -> PreTrainedConfig:
    transformers.logging.set_verbosity_error()
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json, so it is not a model's folder")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the model's config.json: {first_line(error)}") from None
    return config
