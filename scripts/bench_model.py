"""A whole Llama's forward and backward pass, beside transformers' other attention back ends."""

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
from ring_attention.checkpointing import keep_attention

# Where fourteen documents end among 32,768 tokens. Other lengths keep the proportions.
ENDS = (11489, 12760, 12892, 16468, 16960, 17297, 20230, 25172, 25934, 27048, 27931, 30180, 30826)
# Each case's peer comes first. The last row recomputes less than its peer does.
ROWS = ("causal/sdpa", "causal/ring", "packed/flex_attention", "packed/ring", "causal/ring+keep")
LOSS_CHUNK = 8192  # Tokens whose logits exist at once. All at once would set the peak memory.
LOSS_LIMIT, GRADIENT_LIMIT = 1e-3, 0.1  # Relative. A wrong mask moves the gradient by about 1.


class Result(NamedTuple):
    seconds: float
    gibibytes: float
    loss: float
    gradient: Tensor  # Of the first layer's keys, or without backward the last hidden states.


@click.command(context_settings={"show_default": True})
@click.option("--tokens", type=click.IntRange(min=2), default=65536)
@click.option("--layers", type=click.IntRange(min=1), default=16)
@click.option(
    "--heads", type=click.IntRange(min=2), default=16, help="Of size 128, on half as many."
)
@click.option("--vocabulary", type=click.IntRange(min=3), default=32000)
@click.option("--steps", type=click.IntRange(min=1), default=2, help="Timed; the fastest counts.")
@click.option("--row", "rows", type=click.Choice(ROWS), multiple=True, default=ROWS)
@click.option("--backward/--no-backward", default=True, help="On a CPU, flex_attention has none.")
@click.option("--device", default="cuda")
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
    """Time a random bf16 Llama, every layer checkpointed, without an optimizer step.

    Exits non-zero if a row fails, or differs from its peer in loss or gradient.
    """
    torch.manual_seed(0)
    with torch.device(device):
        model = make_model(layers, heads, vocabulary, tokens)
        ids = torch.randint(vocabulary, (1, tokens))
    name = torch.cuda.get_device_name(device) if ids.is_cuda else device
    click.echo(f"{name}: {model.num_parameters() / 1e9:.2f}B parameters, {tokens:,} tokens, bf16")

    peers: dict[str, Result] = {}
    sound = True
    for row in rows:
        case, contender = row.split("/")
        gc.collect()  # Until then, a row that failed inside a checkpoint leaves its hooks in force.
        try:
            with torch.set_grad_enabled(backward):
                result = measure(model, contender, make_batch(ids, case), steps)
        except Exception as error:
            click.echo(f"{row:22} failed: {type(error).__name__}: {str(error)[:500]}")
            sound = False
            continue
        line = f"{row:22} {tokens / result.seconds:9,.0f} tokens/s  {result.gibibytes:5.2f} GiB"
        line += f"  loss {result.loss:.5f}"
        if not contender.startswith("ring"):
            peers[case] = result
        elif peer := peers.get(case):
            gap = float((result.gradient - peer.gradient).norm() / peer.gradient.norm())
            agrees = gap < GRADIENT_LIMIT and abs(result.loss / peer.loss - 1) < LOSS_LIMIT
            sound &= agrees
            line += f"  {peer.seconds / result.seconds:.3f}x its peer, gradient within {gap:.1e}"
            line += "" if agrees else "  DISAGREES"
        click.echo(line)
    raise SystemExit(0 if sound else 1)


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
    ends = [end * tokens // 32768 for end in ENDS] if case == "packed" else []
    documents = torch.arange(tokens, device=ids.device).tensor_split(ends)
    positions = torch.cat([document - document[:1] for document in documents if len(document)])
    return {"input_ids": ids, "position_ids": positions[None], "use_cache": False}


def measure(model: Any, contender: str, batch: dict[str, Any], steps: int) -> Result:
    ours, cuda = contender.startswith("ring"), batch["input_ids"].is_cuda
    if ours:
        hf.enable(model, require_ring=True)
    else:
        model.set_attn_implementation(contender)
    keep = {"context_fn": keep_attention} if contender == "ring+keep" else {}
    model.gradient_checkpointing_enable({"use_reentrant": False, **keep})

    # With one backend allowed, PyTorch runs it or raises.
    only = SDPBackend.CUDNN_ATTENTION if cuda else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(only) if contender == "sdpa" else contextlib.nullcontext():
        run_step(model, batch, ours, layers=2)  # Two layers compile all that the rest need.
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        results = [run_step(model, batch, ours, len(model.model.layers)) for _ in range(steps)]
    return min(results, key=lambda result: result.seconds)


def run_step(model: Any, batch: dict[str, Any], shard: bool, layers: int) -> Result:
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
    return Result(seconds, peak, loss.item(), gradient.float().cpu())


if __name__ == "__main__":
    main()
