"""Scoring the completions of one long prompt, forward and backward, in Qwen3-0.6B's shape.

\b
shared  hf.completion_log_probs, which computes the prompt once.
copies  hf.log_probs on each completion in turn, with its own copy of the prompt.
stock   Those copies through transformers' sdpa, with the completion's logits alone.

The weights are random, in bf16, and nothing is checkpointed. It exits with 1 if a target is missed.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from bench_long_context import QWEN3_06B, TINY
from ring_attention import hf
from ring_attention.cli.arguments import tokens
from ring_attention.launch import DEVICES, launch

LEAST_SPEED_UP = 4  # Over the faster way with copies.
MOST_ERROR = 2  # The distance of "shared" from "stock", over that of "copies", which is rounding.

Way = Callable[[Any, Tensor, Tensor], Tensor]


def shared(model: Any, prompt: Tensor, completions: Tensor) -> Tensor:
    (found,) = hf.completion_log_probs(model, [prompt], [list(completions)])
    return _backward(torch.stack(found))


def copies(model: Any, prompt: Tensor, completions: Tensor) -> Tensor:
    def score(completion: Tensor) -> Tensor:
        labels = F.pad(completion, (len(prompt), 0), value=-100)
        shard = hf.shard_batch({"input_ids": torch.cat([prompt, completion]), "labels": labels})
        return _backward(hf.log_probs(model, shard)[0, len(prompt) :])

    return torch.stack([score(completion) for completion in completions])


def stock(model: Any, prompt: Tensor, completions: Tensor) -> Tensor:
    def score(completion: Tensor) -> Tensor:
        ids = torch.cat([prompt, completion])[None]
        logits = model(ids, use_cache=False, logits_to_keep=len(completion) + 1).logits[0, :-1]
        return _backward(-F.cross_entropy(logits.float(), completion, reduction="none"))

    return torch.stack([score(completion) for completion in completions])


def _backward(log_probs: Tensor) -> Tensor:
    log_probs.sum().backward()
    return log_probs.detach()


class Result(NamedTuple):
    seconds: float
    log_probs: Tensor
    gradient: Tensor  # Of the first layer's key projection, which every later layer bears on.


def run(way: Way, model: Any, prompt: Tensor, completions: Tensor) -> Result:
    model.zero_grad()
    synchronize = torch.get_device_module(prompt.device).synchronize
    synchronize()
    start = time.perf_counter()
    log_probs = way(model, prompt, completions)
    synchronize()
    seconds = time.perf_counter() - start
    return Result(seconds, log_probs, model.model.layers[0].self_attn.k_proj.weight.grad.float())


@click.command(help=__doc__)
@click.option("--prompt", type=tokens, default="16k", metavar="TOKENS", help="Its length.")
@click.option("--completions", type=click.IntRange(1), default=8, help="Their number.")
@click.option("--length", type=tokens, default="1k", metavar="TOKENS", help="Of each completion.")
@click.option("--rounds", type=click.IntRange(1), default=2, help="Timed runs of each way.")
@click.option("--small", is_flag=True, help="Use a tiny model, to try the script on a CPU.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
def main(prompt: int, completions: int, length: int, rounds: int, small: bool, device: str) -> None:
    with launch(device) as world:
        if world.size > 1:
            raise click.UsageError("This compares on one device. Run it without torchrun.")
        shape = TINY if small else QWEN3_06B
        config = AutoConfig.for_model("qwen3", **shape._asdict())
        torch.manual_seed(0)
        with world.device:
            plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            ids = torch.randint(shape.vocab_size, (prompt,))
            rows = torch.randint(shape.vocab_size, (completions, length))
        enabled = copy.deepcopy(plain)
        hf.enable(enabled)
        name = torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU"
        world.say(f"On {name}: a prompt of {prompt} and {completions} completions of {length}.")
        met = compare({shared: enabled, copies: enabled, stock: plain}, ids, rows, rounds)
    sys.exit(0 if met else 1)


def compare(models: dict[Way, Any], prompt: Tensor, completions: Tensor, rounds: int) -> bool:
    for way, model in models.items():  # This compiles the kernels. One copy is like the next.
        run(way, model, prompt, completions if way is shared else completions[:1])
    results: dict[Way, list[Result]] = {way: [] for way in models}
    for _ in range(rounds):
        for way, model in models.items():
            results[way].append(run(way, model, prompt, completions))
            print(f"{way.__name__:<8}{results[way][-1].seconds:.3f} s", flush=True)

    agrees = True
    for field in ("log_probs", "gradient"):
        true, *found = (getattr(results[way][0], field) for way in (stock, shared, copies))
        error, rounding = (float((x - true).norm() / true.norm()) for x in found)
        print(f"{field}: shared is {error:.1e} from stock, and copies {rounding:.1e}.")
        agrees &= error <= MOST_ERROR * rounding
    seconds = {way: statistics.median(x.seconds for x in found) for way, found in results.items()}
    ratios = [seconds[way] / seconds[shared] for way in (copies, stock)]
    print(
        f"shared is {ratios[0]:.2f} times as fast as copies, and {ratios[1]:.2f} times as stock. "
        f"The target is at least {LEAST_SPEED_UP}."
    )
    return agrees and min(ratios) >= LEAST_SPEED_UP


if __name__ == "__main__":
    main()
