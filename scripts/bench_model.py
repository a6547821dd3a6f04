"""Time a whole Llama's forward and backward pass, beside transformers' other attention backends."""

import contextlib
import gc
import time
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, LlamaConfig

from ring_attention import hf
from support.kernel_cases import DOCUMENTS

# A row is "case/contender". Each case starts with the peer that the rows after it must agree with.
# "ring+keep" keeps attention's output, so it recomputes less than its peer does.
ROWS = ("causal/sdpa", "causal/ring", "packed/flex_attention", "packed/ring", "causal/ring+keep")
# The logits exist for this many tokens at a time. All of them at once would set the peak memory.
LOSS_CHUNK = 8192
# These limits are relative to the peer. A wrong mask moves the gradient by about 1.
LOSS_LIMIT, GRADIENT_LIMIT = 1e-3, 0.1
COUNT = click.IntRange(min=1)


class StepResult(NamedTuple):
    """What one step measured.

    `gradient` is that of the first layer's key projection. Without a backward pass, the last hidden
    states take its place.
    """

    seconds: float
    gibibytes: float
    loss: float
    gradient: Tensor


@click.command(context_settings={"show_default": True})
@click.option("--tokens", type=click.IntRange(min=2), default=65536, help="The sequence's length.")
@click.option("--layers", type=COUNT, default=16, help="The number of transformer layers.")
@click.option(
    "--heads",
    type=click.IntRange(min=2),
    default=16,
    help="The number of query heads. Each has size 128, and there are half as many K/V heads.",
)
@click.option(
    "--vocabulary", type=click.IntRange(min=3), default=32000, help="The number of distinct tokens."
)
@click.option(
    "--steps", type=COUNT, default=2, help="Time this many steps, and report the fastest."
)
@click.option(
    "--row",
    "rows",
    type=click.Choice(ROWS),
    multiple=True,
    default=ROWS,
    help="A case and a contender to time. Repeat it for several.",
)
@click.option(
    "--backward/--no-backward",
    default=True,
    help="Include the backward pass, which flex_attention lacks on a CPU.",
)
@click.option("--device", default="cuda", help="Where to compute.")
def main(
    tokens: int,
    layers: int,
    heads: int,
    vocabulary: int,
    steps: int,
    rows: tuple[str, ...],
    backward: bool,
    device: str,
) -> None:
    """Time a random bf16 Llama with every layer checkpointed, and without an optimizer step.

    The exit status is 1 if a row fails, or differs from its peer in loss or gradient.
    """
    torch.manual_seed(0)
    with torch.device(device):
        model = make_model(layers, heads, vocabulary, tokens)
        ids = torch.randint(vocabulary, (1, tokens))
    name = torch.cuda.get_device_name(device) if ids.is_cuda else device
    click.echo(f"{name}: {model.num_parameters() / 1e9:.2f}B parameters, {tokens:,} tokens, bf16")

    peers: dict[str, StepResult] = {}
    passed = True
    for row in rows:
        case, contender = row.split("/")
        # A row that failed inside a checkpoint leaves its hooks in force until it is collected.
        gc.collect()
        try:
            with torch.set_grad_enabled(backward):
                result = measure(model, contender, make_batch(ids, case), steps)
        except Exception as error:
            click.echo(f"{row:22} failed: {type(error).__name__}: {str(error)[:500]}")
            passed = False
            continue
        line = f"{row:22} {tokens / result.seconds:9,.0f} tokens/s  {result.gibibytes:5.2f} GiB"
        line += f"  loss {result.loss:.5f}"
        if not contender.startswith("ring"):
            peers[case] = result
        elif peer := peers.get(case):
            gap = float((result.gradient - peer.gradient).norm() / peer.gradient.norm())
            agrees = gap < GRADIENT_LIMIT and abs(result.loss / peer.loss - 1) < LOSS_LIMIT
            passed &= agrees
            line += f"  {peer.seconds / result.seconds:.3f}x its peer, gradient within {gap:.1e}"
            line += "" if agrees else "  DISAGREES"
        click.echo(line)
    raise SystemExit(0 if passed else 1)


def make_model(layers: int, heads: int, vocabulary: int, tokens: int) -> Any:
    sizes: dict[str, Any] = {
        "vocab_size": vocabulary,
        "hidden_size": 128 * heads,
        "intermediate_size": 384 * heads,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "max_position_embeddings": tokens,
    }
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).train()


def make_batch(ids: Tensor, case: str) -> dict[str, Any]:
    tokens = ids.shape[1]
    # Packed documents have the proportions of the kernel benchmark's.
    ends = [end * tokens // DOCUMENTS[-1] for end in DOCUMENTS[1:-1]] if case == "packed" else []
    documents = torch.arange(tokens, device=ids.device).tensor_split(ends)
    positions = torch.cat([document - document[:1] for document in documents if len(document)])
    return {"input_ids": ids, "position_ids": positions[None], "use_cache": False}


def measure(model: Any, contender: str, batch: dict[str, Any], steps: int) -> StepResult:
    ours, cuda = contender.startswith("ring"), batch["input_ids"].is_cuda
    if ours:
        hf.enable(model, require_ring=True)
    else:
        model.set_attn_implementation(contender)
    hf.save_memory(model, offload=False, keep_attention=contender == "ring+keep")

    # With one backend allowed, PyTorch runs it or raises.
    only = SDPBackend.CUDNN_ATTENTION if cuda else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(only) if contender == "sdpa" else contextlib.nullcontext():
        run_step(model, batch, ours, layers=2)  # Two layers compile all that the rest need.
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        results = [run_step(model, batch, ours, len(model.model.layers)) for _ in range(steps)]
    return min(results, key=lambda result: result.seconds)


def run_step(model: Any, batch: dict[str, Any], shard: bool, layers: int) -> StepResult:
    def summed_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="sum")

    model.config.num_hidden_layers = layers
    model.zero_grad()
    targets = batch["input_ids"][0].roll(-1)
    device = torch.get_device_module(targets.device)
    device.synchronize()
    start = time.perf_counter()
    hidden = model.model(**hf.shard_batch(batch) if shard else batch).last_hidden_state[0]
    chunks = zip(hidden.split(LOSS_CHUNK), targets.split(LOSS_CHUNK), strict=True)
    sums = [checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in chunks]
    loss = torch.stack(sums).sum() / len(targets)
    if loss.requires_grad:
        loss.backward()
    device.synchronize()
    seconds = time.perf_counter() - start

    peak = torch.cuda.max_memory_allocated() / 2**30 if targets.is_cuda else float("nan")
    gradient = model.model.layers[0].self_attn.k_proj.weight.grad if loss.requires_grad else hidden
    return StepResult(seconds, peak, loss.item(), gradient.float().cpu())


if __name__ == "__main__":
    main()
