"""Time a whole Llama's forward and backward pass, beside transformers' other attention backends.

The weights are random, in bf16, every layer is checkpointed, and there is no optimizer step. A case
is "mask/contender", and ours must agree with the peer before it. "ring+keep" keeps attention's
output, so it recomputes less than its peer does.
"""

import contextlib
from typing import Any

import click
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ring_attention import hf
from support.kernel_cases import DOCUMENTS
from support.model_steps import Shape, Step, time_step
from support.runner import Run, benchmark, count

CASES = ("causal/sdpa", "causal/ring", "packed/flex_attention", "packed/ring", "causal/ring+keep")
# The logits exist for this many tokens at a time. All of them at once would set the peak memory.
LOSS_CHUNK = 8192


def make_batch(ids: Tensor, mask: str) -> dict[str, Any]:
    tokens = ids.shape[1]
    # Packed documents have the proportions of the kernel benchmark's.
    ends = [end * tokens // DOCUMENTS[-1] for end in DOCUMENTS[1:-1]] if mask == "packed" else []
    documents = torch.arange(tokens, device=ids.device).tensor_split(ends)
    positions = torch.cat([document - document[:1] for document in documents if len(document)])
    return {"input_ids": ids, "position_ids": positions[None], "use_cache": False}


def fastest_step(model: Any, contender: str, batch: dict[str, Any], steps: int) -> Step:
    ours = contender.startswith("ring")
    if ours:
        hf.enable(model, require_ring=True)
    else:
        model.set_attn_implementation(contender)
    hf.save_memory(model, offload=False, keep_attention=contender == "ring+keep")

    # With one backend allowed, PyTorch runs it or raises.
    only = SDPBackend.CUDNN_ATTENTION if batch["input_ids"].is_cuda else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(only) if contender == "sdpa" else contextlib.nullcontext():
        run_step(model, batch, ours, layers=2)  # Two layers compile all that the rest need.
        results = [run_step(model, batch, ours, len(model.model.layers)) for _ in range(steps)]
    return min(results, key=lambda result: result.seconds)


def run_step(model: Any, batch: dict[str, Any], shard: bool, layers: int) -> Step:
    """Without a backward pass, the last hidden states take the place of the gradient."""
    model.config.num_hidden_layers = layers
    targets, hidden = batch["input_ids"][0].roll(-1), torch.empty(0)

    def summed_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="sum")

    def passes() -> Tensor:
        nonlocal hidden
        hidden = model.model(**hf.shard_batch(batch) if shard else batch).last_hidden_state[0]
        chunks = zip(hidden.split(LOSS_CHUNK), targets.split(LOSS_CHUNK), strict=True)
        sums = [checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in chunks]
        loss = torch.stack(sums).sum() / len(targets)
        if loss.requires_grad:
            loss.backward()
        return loss

    step = time_step(model, passes)
    return step if hidden.requires_grad else step._replace(gradient=hidden.float().cpu())


@benchmark(__doc__, CASES, devices=("cuda", "cpu"), autograd_thread=True)
@count("--tokens", default=65536, least=2, help="The sequence's length.")
@count("--layers", default=16, help="The number of transformer layers.")
@count("--heads", default=16, least=2, help="Query heads of size 128, on half as many K/V heads.")
@count("--vocabulary", default=32000, least=3, help="The number of distinct tokens.")
@count("--steps", default=2, help="Time this many steps, and report the fastest.")
@click.option("--backward/--no-backward", default=True, help="On a CPU, flex_attention has none.")
def main(
    run: Run, tokens: int, layers: int, heads: int, vocabulary: int, steps: int, backward: bool
) -> None:
    shape = Shape(128 * heads, 384 * heads, layers, heads, vocab_size=vocabulary)
    model = shape._replace(num_key_value_heads=heads // 2).model(run.device, "llama")
    ids = torch.randint(vocabulary, (1, tokens), device=run.device)
    run.say(f"{model.num_parameters() / 1e9:.2f}B parameters, {tokens:,} tokens.")
    peers: dict[str, Step] = {}

    def measure(name: str) -> None:
        mask, contender = name.split("/")
        with torch.set_grad_enabled(backward):
            step = fastest_step(model, contender, make_batch(ids, mask), steps)
        run.row(tokens_a_second=tokens / step.seconds, **step.figures())
        if not contender.startswith("ring"):
            peers[mask] = step
        elif mask in peers:
            run.say(f"  => {peers[mask].seconds / step.seconds:.3f} times as fast as its peer")
            step.require_to_match(run, peers[mask])

    run.each(measure)


if __name__ == "__main__":
    main()
