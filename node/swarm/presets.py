"""Named starting points for a manifest, as changes to the defaults."""

from typing import Any

from dgrpo.node.errors import InputError

DEFAULT_PRESET = "tiny"

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {},
    # This model seldom gets a problem right, so it needs examples and credit for form to learn at all.
    "smol": {
        "rounds": 12,
        "grace": 180.0,
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "task.name": "gsm8k",
        "task.examples": 2,
        "task.form_credit": 0.2,
        "task.eval_size": 32,
        "task.eval_samples": 2,
        "grpo.prompts": 2,
        "grpo.group": 8,
        "grpo.lr": 1e-5,
        "sampling.max_tokens": 96,
    },
    # The settings of "Hail to the Thief" (arXiv 2511.09780).
    "paper-math": {
        "rounds": 100,
        "grace": 600.0,
        "model.name": "Qwen/Qwen2.5-1.5B",
        "task.name": "gsm8k",
        "task.eval_samples": 1,
        "grpo.prompts": 32,
        "grpo.group": 12,
        "grpo.lr": 2e-5,
        "sampling.max_tokens": 1024,
    },
}


def preset_settings(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return dict(PRESETS[name])
