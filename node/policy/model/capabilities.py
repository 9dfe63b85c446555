"""Finds out which fast paths an architecture allows, by comparing each with plain forward passes.

A model that fails one, such as a recurrent, ALiBi or sliding-window model, takes a slower path.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dgrpo.node.policy.model.attention import accept_layouts, refuse_layouts
from dgrpo.node.policy.model.model import Model, Tokens
from dgrpo.node.policy.model.packing import Episode, PackedRows, completion_logits
from dgrpo.node.policy.model.prepacking import may_prepack, prepacked
from dgrpo.node.policy.model.settings import lacked_memory
from dgrpo.node.policy.sampling.decoders import CachedDecoder, Decoder, SharingDecoder
from dgrpo.node.policy.verify.prefills import continued

log = logging.getLogger(__name__)

# In a narrower model, a layout's many small operations cost more than they save.
LAYOUT_WIDTH = 256
# Fewer logits than this for each token take less memory than its activations.
SPLIT_VOCABULARY = 4096

# Logits, and the text that each row of them follows.
TrialLogits = tuple[Tensor, list[Tokens]]

_EPISODES = [Episode((5, 6), (7, 8, 9, 10)), Episode((5, 6), (11, 12, 13))]


def with_capabilities(model: Model) -> Model:
    """Returns the model with a flag set for each fast path that gives the right logits.

    Recurrent layers and ALiBi, for example, do not allow packing.
    """
    model = replace(model, splits_head=model.vocabulary_size >= SPLIT_VOCABULARY and _splits_head(model))
    model = replace(
        model,
        decodes_together=_matches_plain_passes(partial(_decoding, CachedDecoder), model),
        shares_prompts=_matches_plain_passes(_packed_rows, model),
        continues_prompts=_matches_plain_passes(_continued_rows, model),
        # A layout replaces the model's own mask, and knows of no window.
        takes_layouts=model.width >= LAYOUT_WIDTH and not model.attention_window and _takes_layouts(model),
    )
    return replace(model, prepacks=may_prepack(model) and _matches_plain_passes(_prepacked_decoding, model))


@torch.inference_mode()
def _splits_head(model: Model) -> bool:
    """Returns whether the output layer can run separately from the rest of the model.

    It cannot if the model caps or scales its logits, however little that changes the ones tried here.
    """
    if (head := model.network.get_output_embeddings()) is None:
        return False
    outputs: list[Tensor] = []
    with head.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        logits_V = model.next_logits((5, 6))
    untouched = len(outputs) == 1 and torch.equal(outputs[0].flatten(0, -2)[-1], logits_V)
    return untouched and _matches_plain_passes(_one_row, replace(model, splits_head=True))


def _takes_layouts(model: Model) -> bool:
    accept_layouts(model.network)
    trials = (partial(_decoding, SharingDecoder), _packed_rows)
    if all(_matches_plain_passes(trial, replace(model, takes_layouts=True)) for trial in trials):
        return True
    refuse_layouts(model.network)
    return False


@torch.inference_mode()
def _matches_plain_passes(trial: Callable[[Model], TrialLogits], model: Model) -> bool:
    try:
        logits, prefixes = trial(model)
    except (TypeError, ValueError, RuntimeError, AttributeError, LookupError, AssertionError) as error:
        # A fast path changes the update's bits, so it must not depend on the memory that is free.
        if lacked_memory(error):
            raise
        log.debug("%s fails: %s", trial, error)
        return False
    plain = torch.stack([model.next_logits(prefix) for prefix in prefixes])
    return bool((logits - plain).abs().max() <= 1e-4 * plain.abs().max())


def _decoding(kind: Callable[[Model, list[Tokens]], Decoder], model: Model) -> TrialLogits:
    decoder = kind(model, [(5, 6, 7, 8), (5, 10)])
    decoder.advance([0, 1, 1], [11, 12, 13])
    return decoder.logits_RV, [(5, 6, 7, 8, 11), (5, 10, 12), (5, 10, 13)]


def _prepacked_decoding(model: Model) -> TrialLogits:
    return _decoding(SharingDecoder, prepacked(model))


def _one_row(model: Model) -> TrialLogits:
    return model.logits_at({"input_ids": model.tensor([(5, 6)])}, [1]).whole(), [(5, 6)]


def _packed_rows(model: Model) -> TrialLogits:
    logits, _ = completion_logits(model, _EPISODES, PackedRows([[0, 1]]))
    return logits[-2:], [(5, 6, 11), (5, 6, 11, 12)]


def _continued_rows(model: Model) -> TrialLogits:
    return continued(model, _EPISODES).whole()[-3:], [(5, 6), (5, 6, 11), (5, 6, 11, 12)]
