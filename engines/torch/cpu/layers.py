"""Runs all the decoder layers on arrays, since calls into torch would be a fifth of a short step.

transformers keeps its embeddings, RoPE tables and expert routers. Activations are float32.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, from_numpy, nn

from engines.torch.cpu.attention import PagedAttention
from engines.torch.cpu.kernels.products import Floats
from engines.torch.cpu.modules import Attention, Linear, Norm, feed_forward
from engines.torch.cpu.weights import Packer
from engines.torch.model import Model


def accelerate(model: Model, packer: Packer) -> None:
    """Replaces the model's modules in place, a layer at a time so that little is held twice."""
    decoder, config = model.decoder, model.architecture.config
    layers = [Layer(packer, decoder.layers.pop(0), config) for _ in range(len(decoder.layers))]
    decoder.layers.append(Layers(layers))
    decoder.norm = OnTensors(Norm(decoder.norm))
    decoder.embed_tokens.register_forward_hook(lambda _, __, embedded: embedded.float())
    model.module.lm_head = OnTensors(Linear(packer, model.module.lm_head))
    for parameter in model.module.parameters():  # the rest still map the checkpoint's files
        parameter.data = parameter.data.clone()


class Layer:
    """Every family in `FAMILIES` wires its layers like this."""

    def __init__(self, packer: Packer, original: Any, config: Any) -> None:
        self._first_norm = Norm(original.input_layernorm)
        self._attention = Attention(packer, original.self_attn, config)
        self._second_norm = Norm(original.post_attention_layernorm)
        block = getattr(original, "mlp", None) or original.block_sparse_moe
        self._feed_forward = feed_forward(packer, block, config)
        self._multiplier = getattr(original, "residual_multiplier", 1)

    def store(self, x: Floats, cos: Floats, sin: Floats, paged: PagedAttention) -> Floats:
        return self._attention.store(self._first_norm(x), cos, sin, paged)

    def update(self, x: Floats, heads: Floats, paged: PagedAttention) -> None:
        self._add(x, self._attention.attend(heads, paged))
        self._add(x, self._feed_forward(self._second_norm(x)))

    def _add(self, x: Floats, change: Floats) -> None:
        if self._multiplier != 1:
            change *= self._multiplier
        x += change


class Layers(nn.Module):
    """The last one stores every token's KV, and goes on with only those that need logits."""

    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        *self._first, self._last = layers

    def forward(
        self, hidden: Tensor, position_embeddings: Any, attend: PagedAttention, **unused: Any
    ) -> Tensor:
        x, cos, sin = (each.numpy()[0] for each in (hidden, *position_embeddings))
        for layer in self._first:
            layer.update(x, layer.store(x, cos, sin, attend), attend)
        heads = self._last.store(x, cos, sin, attend)
        if len(x := x[attend.wanted]):
            attend.keep_wanted()
            self._last.update(x, heads[attend.wanted], attend)
        return from_numpy(x[None])


class OnTensors(nn.Module):
    def __init__(self, function: Callable[[Floats], Floats]) -> None:
        super().__init__()
        self._function = function

    def forward(self, hidden: Tensor) -> Tensor:
        out = self._function(hidden.numpy().reshape(-1, hidden.shape[-1]))
        return from_numpy(out.reshape(*hidden.shape[:-1], out.shape[-1]))
