"""Low-rank adapters, through peft. They are then the only trainable weights."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from dgrpo.node.errors import InputError, first_line
from dgrpo.node.swarm.training_settings import LoraSettings

if TYPE_CHECKING:
    from peft import LoraConfig

ADAPTER = "default"


def add_adapters(network: PreTrainedModel, settings: LoraSettings) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    layers = {
        name.rpartition(".")[2] for name, each in network.named_modules() if _is_adaptable(network, each)
    }
    if unknown := set(settings.targets) - layers:
        raise InputError(
            f"lora.targets: this model has no linear layer {min(unknown)}; it has {', '.join(sorted(layers))}"
        )
    config = LoraConfig(
        r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.targets or "all-linear"
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config, network, ADAPTER)
    except ValueError as error:
        raise InputError(f"this model takes no LoRA; set lora.rank = 0 ({first_line(error)})") from None
    network.eval()
    # Every member must start from the same values, and only this generator promises them in every release.
    random = np.random.RandomState(0)
    for name, parameter in sorted(network.named_parameters()):
        if ".lora_A." in name:
            bound = parameter.shape[1] ** -0.5
            parameter.data.copy_(torch.from_numpy(random.uniform(-bound, bound, parameter.shape)))


def save_adapters(network: PreTrainedModel, folder: Path) -> None:
    """As peft saves them, which is what vLLM reads."""
    from peft import get_peft_model_state_dict

    config: LoraConfig = vars(network)["peft_config"][ADAPTER]
    config.save_pretrained(str(folder))
    tensors = get_peft_model_state_dict(network, save_embedding_layers=False)
    save_file(
        {f"base_model.model.{name}": each.cpu() for name, each in tensors.items()},
        folder / "adapter_model.safetensors",
    )


class _HalvedLinear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        casts_anyway = torch.is_autocast_enabled(input.device.type)
        return torch.nn.functional.linear(
            input, self.weight if casts_anyway else self.weight.to(input.dtype), self.bias
        )


def halve_frozen_weights(network: PreTrainedModel) -> None:
    """Those published in bfloat16 lose nothing by being held in it, and still compute in float32."""
    for layer in network.modules():
        if (
            type(layer) is torch.nn.Linear
            and _is_adaptable(network, layer)
            and not layer.weight.requires_grad
        ):
            halved = layer.weight.data.bfloat16()
            if torch.equal(halved.float(), layer.weight):
                layer.weight.data, layer.__class__ = halved, _HalvedLinear


def _is_adaptable(network: PreTrainedModel, layer: Any) -> bool:
    # GPT-2's linear layers are called Conv1D.
    linear = isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"
    return linear and layer is not network.get_output_embeddings()
