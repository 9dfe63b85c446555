"""The real vLLM, on a CPU."""

import itertools
import json
import subprocess

import pytest
from support.changed_models import model_with
from support.nodes import SMALL, set_flags
from support.patches import vllm_on_cpu
from support.programs import patched
from support.trainers import NATIVE, lab_run

pytestmark = pytest.mark.vllm

FEW = {"grpo.prompts": 2, "grpo.group": 2, "sampling.max_tokens": 10}
SMOL = {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "grpo.prompts": 1, "sampling.top_p": 0.9}


def trial(precision, settings):
    command = [
        *patched(vllm_on_cpu, "support.programs.vllm_trial"),
        "cpu",
        precision,
        "tiny",
        json.dumps(settings),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "settings",
    [
        {"grpo.lr": 3e-3},
        {"grpo.lr": 3e-3, "sampling.logprobs": True, "sampling.temperature": 1.0},
        {"grpo.lr": 3e-3, "lora.rank": 4},
        SMOL | {"grpo.lr": 2e-4},
        SMOL | {"grpo.lr": 1e-3, "lora.rank": 8},
    ],
    ids=["tiny", "tiny-logprobs", "tiny-lora", "smol", "smol-lora"],
)
def test_it_samples_the_same_tokens_before_and_after_updates(settings):
    stages = trial("float32", FEW | NATIVE | {"sampling.temperature": 0.9} | settings)
    for stage in stages:
        assert stage["vllm"] == stage["settled"] == stage["transformers"]
        assert stage["logprobs"][0] == pytest.approx(stage["logprobs"][1], abs=2e-4)
        assert stage["claims"][0] == pytest.approx(stage["claims"][1], abs=2e-4)
        assert bool(stage["claims"][0]) == ("sampling.logprobs" in settings)
    for before, after in itertools.pairwise(stages):
        assert abs(before["logprobs"][0] - after["logprobs"][0]) > 2e-3
    assert stages[0]["vllm"] != stages[-1]["vllm"]


def test_it_drafts_no_padded_id_and_takes_the_trimmed_weights(tmp_path):
    settings = model_with(tmp_path / "model", padded=True) | {"grpo.lr": 3e-3, "sampling.logprobs": True}
    for stage in trial("float32", FEW | NATIVE | settings):
        assert stage["vllm"] == stage["transformers"]
        assert stage["claims"][0] == pytest.approx(stage["claims"][1], abs=2e-4)


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        (
            "bfloat16",
            {"grpo.lr": 3e-3, "grpo.group": 4, "sampling.max_tokens": 24, "sampling.logprobs": True},
        ),
        ("float16", {"grpo.lr": 3e-3, "lora.rank": 4}),
        ("float16", SMOL | {"grpo.lr": 2e-5, "grpo.group": 4, "sampling.max_tokens": 48}),
        ("bfloat16", SMOL | {"grpo.lr": 2e-4, "grpo.group": 4, "sampling.max_tokens": 48, "lora.rank": 8}),
    ],
    ids=["tiny", "tiny-lora", "smol", "smol-lora"],
)
def test_its_drafts_in_half_precision_become_the_exact_samplers_tokens(precision, settings):
    stages = trial(precision, FEW | settings)
    print(precision, stages[-1]["counts"])
    assert all(stage["settled"] == stage["transformers"] for stage in stages)
    assert stages[0]["settled"] != stages[-1]["settled"]
    # Drafts from stale weights or other noise would be right too, after many more tries.
    assert stages[-1]["counts"]["drafted"] < 2 * stages[-1]["counts"]["kept"]


def test_it_takes_part_in_a_swarm_beside_transformers(nodes):
    flags = ["--no-evaluate", "--rounds", "3"]
    # By speed, vLLM on a CPU would get no work after its first round.
    settings = {"grpo.lr": 5e-4, "shares": "equal"}
    founder = nodes.start(
        "founder", *flags, *set_flags(SMALL | settings | {"min_members": 2, "grace": 200.0})
    )
    joiner = nodes.start(
        "joiner",
        "--join",
        founder.invite(),
        "--engine",
        "vllm",
        "--precision",
        "float16",
        *flags,
        patch=vllm_on_cpu,
    )
    joiner.process.wait(900)
    ends = [joiner.finish(), founder.finish()]
    assert "starting vLLM" in joiner.log and "may be faster" not in joiner.log
    assert [(peer.completions, peer.rejected, peer.missing) for peer in ends[1].peers] == [(24, 0, 0)] * 2
    in_lab = lab_run(settings | {"rounds": 3})
    assert founder.summaries()[1].steps
    assert {end.weights_digest for end in ends} == {in_lab.nodes[0].weights_digest}
