"""Inputs whose keys share an offset, as a trained model's do. A flash kernel's dQ suffers there."""

import itertools
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

MODEL, LAYER, HEADS, TOKENS = "EleutherAI/pythia-160m", 10, 4, 1024


class Activations(NamedTuple):
    """`(1, tokens, heads, size)` each, in fp32."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor


def shifted(
    documents: Sequence[int], d: int, key_offset: float, value_offset: float = 0.0
) -> Activations:
    """Normal inputs, 4 heads on 2. Each document's heads get offsets of these deviations."""
    generator = torch.Generator().manual_seed(0)

    def normal(tokens: int, heads: int) -> Tensor:
        return torch.randn(1, tokens, heads, d, generator=generator)

    q, k, v, dout = (normal(documents[-1], heads) for heads in (4, 2, 2, 4))
    for start, stop in itertools.pairwise(documents):
        k[:, start:stop] += key_offset * normal(1, 2)
        v[:, start:stop] += value_offset * normal(1, 2)
    return Activations(q, k, v, dout)


def uniform(tokens: int, d: int) -> Activations:
    """q, k and v from 0 to 1, and an upstream gradient from 0.5 to 1.5."""
    q, k, v, dout = torch.rand(4, 1, tokens, 4, d, generator=torch.Generator().manual_seed(0))
    return Activations(q, k, v, dout + 0.5)


def of_a_model() -> Activations:
    """Some heads of one layer of `MODEL`, which this downloads, as it learns Python's manual."""
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    found: list[Tensor] = []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        if module.layer_idx == LAYER:
            found.extend([q, k, v, out])
        return out.transpose(1, 2), None

    AttentionInterface.register("recorded", attend)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="recorded"
    )
    text = AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"], return_tensors="pt")
    tokens = text.input_ids[:, :TOKENS]
    loss = model(tokens, labels=tokens).loss
    *qkv, out = found
    tensors = *qkv, *torch.autograd.grad(loss, out)
    return Activations(*(x.detach()[:, :HEADS].transpose(1, 2).contiguous() for x in tensors))
