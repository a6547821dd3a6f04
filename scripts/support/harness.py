"""What the `assert*.py` scripts share: their options, starting ranks, and judging errors."""

import math
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import click
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ring_attention.compat.distributed import all_gather_same_dim, is_distributed
from ring_attention.launch import World, launch
from ring_attention.local_ranks import LocalRanks, RankError
from support.runner import count, switch

NamedTensors = dict[str, Tensor]


class Comparison(NamedTuple):
    """The tensors that one rank computed, and their true values in float64, by the same names."""

    found: NamedTensors
    expected: NamedTensors


Check = Callable[[SimpleNamespace, World], Comparison]

# The relative error allowed to one attention call.
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2, "float64": 1e-12}
MODEL_SLACK = 4  # A model rounds many times, so it is allowed this many times as much.
LONGEST_DENSE = 2048  # Longer sequences are checked against the reference backend by default.


def command(check: Check, *options: Any, slack: float = 1) -> click.Command:
    """A command that runs `check`, with `options` and those that every script has."""
    common = [
        click.option(
            "--backend", default="auto", help="The kernels: auto, reference, triton, cudnn or cuda."
        ),
        click.option(
            "--dtype",
            type=click.Choice(list(TOLERANCES)),
            help="The default is float32, or bfloat16 for the cuda and cudnn backends.",
        ),
        click.option("--seed", default=0, help="The seed of the weights and inputs."),
    ]

    def main(**arguments: Any) -> None:
        _run(check, arguments, slack)

    for option in reversed([*options, *common]):
        option(main)
    return click.command(help=check.__doc__, context_settings={"show_default": True})(main)


RANK_OPTIONS = (
    count("--world-size", default=8, help="The number of ranks to start, unless under torchrun."),
    switch("--use-cuda", help="Run on GPUs over NCCL. Ranks share a GPU if there are too few."),
    count("--seq-len", default=31, help="The length of a whole sequence."),
    count("--heads", default=8, help="The number of query heads."),
)
MODEL_OPTIONS = (
    *RANK_OPTIONS,
    count("--batch-size", default=2, help="The number of samples on each rank."),
    switch("--batch-size-var-len", help="Add the rank to the batch size."),
    count("--num-sharded-batches", default=1, help="The number of rings. Zig-zag always has one."),
    count("--model-dim", default=8, help="The model's width."),
    count("--num-grouped-query-heads", default=2, help="How many query heads share a K/V head."),
    count("--dim-head", default=16, help="The head size."),
)
RING_OPTIONS = (
    *MODEL_OPTIONS,
    count("--num-buckets", default=2, help="The number of buckets in a shard."),
    switch("--causal", help="Hide later tokens."),
    switch("--striped-ring-attn", help="Stripe the tokens over the ranks."),
    switch(
        "--compare-regular-attn",
        help=f"Compare with dense attention even past {LONGEST_DENSE} tokens.",
    ),
)


def model_settings(options: SimpleNamespace, world: World) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of a ring model, and of the plain model that it must match."""
    shard = math.ceil(options.seq_len / world.size) * options.num_sharded_batches
    bucket_size = max(1, shard // options.num_buckets)
    shared = {
        "dim": options.model_dim,
        "causal": options.causal,
        "heads": options.heads,
        "dim_head": options.dim_head,
        "num_grouped_query_heads": options.num_grouped_query_heads,
    }
    ring = {
        "ring_attn": True,
        "auto_shard_seq": True,
        "striped_ring_attn": options.striped_ring_attn,
        "ring_seq_size": math.ceil(shard / bucket_size) * bucket_size,
        "bucket_size": bucket_size,
        "backend": options.backend,
    }
    dense = options.compare_regular_attn or options.seq_len <= LONGEST_DENSE
    return shared | ring, shared | {"force_regular_attn": dense, "backend": "reference"}


def own_batch_size(options: SimpleNamespace, world: World) -> int:
    """This rank's number of samples. It also gives the rank a seed of its own, to draw them."""
    torch.manual_seed(options.seed + 1 + world.rank)
    return options.batch_size + world.rank * options.batch_size_var_len


def differentiate(function: Callable[..., Tensor], **inputs: Tensor) -> NamedTensors:
    """The output of `function`, and its float inputs' gradients under a random upstream one."""
    inputs = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    out = function(*inputs.values())
    upstream = torch.randn(
        out.shape, generator=torch.Generator().manual_seed(torch.initial_seed() + 1)
    )
    # Multiples of 1/16 are the same numbers in every dtype.
    out.backward(upstream.mul(16).round().div(16).to(out))
    return {"out": out, **{f"d{name}": x.grad for name, x in inputs.items() if x.grad is not None}}


def train_step(model: nn.Module, x: Tensor) -> NamedTensors:
    """The output of `model` under DDP, and the gradients of its input and weights."""
    wrapped = nn.parallel.DistributedDataParallel(model) if is_distributed() else model
    found = differentiate(wrapped, x=x)
    for name, weight in model.named_parameters():
        found[f"d {name}"] = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return found


def compare_models(model: nn.Module, plain: nn.Module, x: Tensor, dtype: torch.dtype) -> Comparison:
    """A training step of `model` in `dtype`, and of `plain` with the same weights in float64."""
    # Only parameters are copied: the rotary frequencies, a buffer, must not be rounded.
    weights = dict(model.to(x.device, dtype).named_parameters())
    plain.to(x.device, torch.float64).load_state_dict(weights, strict=False)
    exact_x = x.double() if x.is_floating_point() else x
    return Comparison(found=train_step(model, x), expected=train_step(plain, exact_x))


def _run(check: Check, arguments: dict[str, Any], slack: float) -> None:
    """Run `check` on every rank, and exit with status 1 if any rank finds a mismatch."""
    options = SimpleNamespace(**{"world_size": 1, **arguments})
    name = options.dtype or ("bfloat16" if options.backend in ("cuda", "cudnn") else "float32")
    options.dtype, options.tolerance = getattr(torch, name), slack * TOLERANCES[name]
    if options.use_cuda and not torch.cuda.is_available():
        raise click.ClickException("PyTorch finds no CUDA device. Run without the CUDA switch.")
    is_a_rank = options.world_size == 1 or "WORLD_SIZE" in os.environ or dist.is_initialized()
    try:
        passed = _judge(check, options) if is_a_rank else _judge_on_new_ranks(check, options)
    except (RankError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    if not passed:
        sys.exit(1)


def _judge_on_new_ranks(check: Check, options: SimpleNamespace) -> bool:
    # The slow imports run once, and DDP's is torch._dynamo. A process on CUDA cannot be forked.
    preload = [] if options.use_cuda else ["ring_attention", "torch._dynamo"]
    backend, timeout = "nccl" if options.use_cuda else "gloo", dist.default_pg_timeout
    with LocalRanks(backend, preload=preload, timeout=timeout.total_seconds()) as ranks:
        threads = max(1, torch.get_num_threads() // options.world_size)
        ranks.run(options.world_size, torch.set_num_threads, threads, deadline=None)
        return all(ranks.run(options.world_size, _judge, check, options, deadline=None))


def _judge(check: Check, options: SimpleNamespace) -> bool:
    """Run `check` on this rank, and print each tensor's worst error over all ranks."""
    with launch("cuda" if options.use_cuda else "cpu") as world:
        torch.manual_seed(options.seed)
        found, expected = check(options, world)
        errors = torch.stack([_error(found[name], expected[name]) for name in expected])
        worst, ranks = torch.stack(all_gather_same_dim(errors)).max(0)  # NaN counts as the largest.
        width = max(len(name) for name in [*expected, "tensor"])
        world.say(f"{'tensor':{width}}  relative error  tolerance  worst rank")
        for name, value, rank in zip(expected, worst.tolist(), ranks.tolist(), strict=True):
            verdict = "ok" if value <= options.tolerance else "MISMATCH"
            world.say(
                f"{name:{width}}  {value:14.2e}  {options.tolerance:9.1e}  {rank:10}  {verdict}"
            )
        passed = bool((worst <= options.tolerance).all())
        world.say(f"{'Passed' if passed else 'FAILED'}: {world.size} rank(s), {options.dtype}.")
        # This is a barrier. The first rank to exit would stop rank 0 while it is still printing.
        all_gather_same_dim(errors)[0].tolist()
    return passed


def _error(x: Tensor, true: Tensor) -> Tensor:
    """The error relative to `true`, or the absolute one where that is zero."""
    if x.shape != true.shape:
        return true.new_tensor(torch.inf)
    distance, size = (x.detach() - true.detach()).norm(), true.detach().norm()
    return distance / size if size > 1e-12 else distance
