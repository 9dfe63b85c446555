"""Multiplies a half-precision judge's weights in float32, without keeping a wider copy of them.

AVX2 has no half-precision products, and torch's substitute is several times slower on long prompts.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

# Each slice of this many outputs is widened in turn, and so stays in the cache.
SLICE = 512
# With this many tokens or fewer, widening takes longer than it saves.
FEW_TOKENS = 3


class _WideningLinear(torch.nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        if states.numel() <= FEW_TOKENS * self.in_features:
            return super().forward(states)
        wide, product = states.float(), states.new_empty(*states.shape[:-1], self.out_features)
        for start in range(0, self.out_features, SLICE):
            outputs = slice(start, start + SLICE)
            bias = None if self.bias is None else self.bias[outputs].float()
            product[..., outputs] = linear(wide, self.weight[outputs].float(), bias)
        return product


def widen_products(network: torch.nn.Module) -> None:
    """Make the network's half-precision linear layers compute in float32. Their weights stay as they are."""
    for layer in network.modules():
        if type(layer) is torch.nn.Linear and layer.weight.dtype in (torch.bfloat16, torch.float16):
            layer.__class__ = _WideningLinear
