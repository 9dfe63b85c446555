"""The architectures that exact arithmetic covers, as their differences from Llama.

To add a family, give its differences in `FAMILIES`, and a small config in `tests/support/exact_models.py`.
The tests then compare its logits and gradients with the stock model's.
"""

from dataclasses import dataclass
from typing import Any, Literal

from dgrpo.node.policy.exact.formulas import BLOCK, Activation

# A window that hides nothing.
NO_WINDOW = 2**30


class Uncovered(Exception):
    """Exact arithmetic has no rule for something in this model. The message names it."""


@dataclass(frozen=True)
class Family:
    """An architecture's differences from Llama."""

    # The linear layers whose outputs, side by side, are the queries, keys and values; then the MLP's halves.
    attention_inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    # The norms before and after attention, and before and after the MLP.
    attention_norms: tuple[str, str | None] = ("input_layernorm", None)
    mlp_norms: tuple[str, str | None] = ("post_attention_layernorm", None)
    # Whether each head's queries and keys have a norm.
    head_norms: bool = False
    # What a norm adds to its weight.
    norm_offset: float = 0.0
    # Whether embeddings are multiplied by the root of their width.
    scales_embeddings: bool = False
    # The layers that `sliding_window` applies to. `listed` goes by `layer_types`.
    windows: Literal["none", "all", "listed"] = "none"
    # The names of some settings in the model's config. The last lists a 0 for each layer without rotation.
    activation: str = "hidden_act"
    score_divisor: str | None = None
    rotated_layers: str | None = None

    def window(self, config: Any, layer: int) -> int:
        """Returns how many tokens back this layer attends."""
        listed = self.windows == "listed" and config.layer_types[layer] == "sliding_attention"
        return (
            min(config.sliding_window or NO_WINDOW, NO_WINDOW)
            if listed or self.windows == "all"
            else NO_WINDOW
        )


# By `model_type`. For a model that also reads images, that of its text part.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows="all"),
    "qwen2": Family(windows="listed"),
    "qwen3": Family(head_norms=True, windows="listed"),
    "qwen3_moe": Family(head_norms=True, windows="all"),
    "smollm3": Family(windows="listed", rotated_layers="no_rope_layers"),
    "phi3": Family(attention_inputs=("qkv_proj",), mlp_inputs=("gate_up_proj",), windows="all"),
    "gemma3_text": Family(
        attention_norms=("input_layernorm", "post_attention_layernorm"),
        mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        head_norms=True,
        norm_offset=1.0,
        scales_embeddings=True,
        windows="listed",
        activation="hidden_activation",
        score_divisor="query_pre_attn_scalar",
    ),
}

ACTIVATIONS = {
    "silu": Activation(1.0, 0.0),
    # tanh(x) is 2 * sigmoid(2 * x) - 1.
    "gelu_pytorch_tanh": Activation(1.5957692, 0.07135482),
}
# Settings that must be off.
UNCOVERED_SETTINGS = (
    "quantization_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


def family_of(whole_config: Any) -> Family:
    """Returns the family of a model's config, or raises `Uncovered`."""
    config = whole_config.get_text_config()
    if (family := FAMILIES.get(config.model_type)) is None or whole_config.model_type not in (
        *FAMILIES,
        "gemma3",
    ):
        raise Uncovered(f"the architecture {whole_config.model_type!r:.40}")
    for setting in UNCOVERED_SETTINGS:
        if getattr(config, setting, None) or getattr(whole_config, setting, None):
            raise Uncovered(f"the setting {setting}")
    if (activation := getattr(config, family.activation)) not in ACTIVATIONS:
        raise Uncovered(f"the activation {activation!r:.40}")
    if (width := head_width(config)) > BLOCK or width % 2:
        raise Uncovered(f"heads of width {width}")
    return family


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
