"""Stand-ins for the modules inside transformers' decoder layers, built on the CPU kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, nn
from torch.nn.functional import embedding_bag

from engines.torch.cpu.attention import PagedAttention
from engines.torch.cpu.kernels.products import Floats
from engines.torch.cpu.kernels.rows import normalise, silu_gate
from engines.torch.cpu.weights import Packed, Packer


class Linear:
    def __init__(self, packer: Packer, *parts: Any) -> None:
        """Computes all `parts` in one product, with their outputs side by side."""
        self._weights = Packed(packer, [part.weight for part in parts])
        self._bias = None
        if parts[0].bias is not None:
            self._bias = torch.cat([part.bias for part in parts]).float().numpy()

    def __call__(self, x: Floats) -> Floats:
        out = self._weights(x)
        if self._bias is not None:
            out += self._bias
        return out


class Norm:
    def __init__(self, original: Any) -> None:
        self._weights = original.weight.float().numpy()[None].copy()
        self._epsilon = float(original.variance_epsilon)

    def __call__(self, x: Floats) -> Floats:
        out = np.empty_like(x)
        normalise(x, self._weights, self._epsilon, out)
        return out


class Attention:
    def __init__(self, packer: Packer, original: Any, config: Any) -> None:
        self._project = Linear(packer, original.q_proj, original.k_proj, original.v_proj)
        self._output = Linear(packer, original.o_proj)
        self._layer: int = original.layer_idx
        self._head_size: int = original.head_dim
        self._scaling = float(original.scaling)
        self._window = getattr(original, "sliding_window", None)
        if config.model_type in ("mistral", "mixtral"):  # the same in all their layers
            self._window = config.sliding_window
        self._norms = None
        if hasattr(original, "q_norm"):
            weights = [original.q_norm.weight] * config.num_attention_heads
            weights += [original.k_norm.weight] * config.num_key_value_heads
            self._norms = torch.stack(weights).float().numpy()
            self._epsilon = float(original.q_norm.variance_epsilon)

    def store(self, x: Floats, cos: Floats, sin: Floats, paged: PagedAttention) -> Floats:
        """Writes the tokens' KV to the cache, and returns their heads, queries first."""
        flat = self._project(x)
        if self._norms is not None:
            normalise(flat, self._norms, self._epsilon, flat)
        heads = flat.reshape(len(flat), -1, self._head_size)
        paged.store(self._layer, heads, cos, sin)
        return heads

    def attend(self, heads: Floats, paged: PagedAttention) -> Floats:
        return self._output(paged.attend(self._layer, heads, self._window, self._scaling))


def feed_forward(packer: Packer, block: Any, config: Any) -> Callable[[Floats], Floats]:
    if hasattr(block, "experts"):
        block.experts = Experts(packer, block.experts, config)
        for parameter in block.parameters():  # the router's, which map the checkpoint's files
            parameter.data = parameter.data.to(torch.float32, copy=True)
        return lambda x: block(from_numpy(x[None])).numpy()[0]
    up, down = Linear(packer, block.gate_proj, block.up_proj), Linear(packer, block.down_proj)
    gate = _gate(block, config)
    return lambda x: down(gate(up(x)))


class Experts(nn.Module):
    def __init__(self, packer: Packer, original: Any, config: Any) -> None:
        super().__init__()
        self._count = len(original.down_proj)
        self._up = Packed(packer, [original.gate_up_proj])
        self._gate = _gate(original, config)
        self._down = Packed(packer, [original.down_proj])

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts = chosen.numpy().ravel()
        order = experts.argsort(kind="stable")
        counts = np.bincount(experts, minlength=self._count)
        both = self._up(hidden.numpy(), counts, order // chosen.shape[1])
        outputs = from_numpy(self._down(self._gate(both), counts))
        places = from_numpy(order.argsort().reshape(chosen.shape))
        return embedding_bag(places, outputs, mode="sum", per_sample_weights=weights.contiguous())


def _gate(original: Any, config: Any) -> Callable[[Floats], Floats]:
    """Turns gate and up projections, side by side, into the down projection's input."""
    activate = original.act_fn

    def silu(both: Floats) -> Floats:
        out = np.empty((len(both), both.shape[1] // 2), np.float32)
        silu_gate(both, out)
        return out

    def other(both: Floats) -> Floats:
        gate, up = from_numpy(both).chunk(2, -1)
        out: Floats = (activate(gate) * up).numpy()
        return out

    return silu if config.hidden_act == "silu" else other
