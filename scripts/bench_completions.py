"""Scoring the completions of one long prompt, forward and backward, in Qwen3-0.6B's shape.

\b
shared  hf.completion_log_probs, which computes the prompt once.
copies  hf.log_probs on each completion in turn, with its own copy of the prompt.
stock   Those copies through transformers' sdpa, with the completion's logits alone.

The weights are random, in bf16, and nothing is checkpointed.
"""

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention import hf
from ring_attention.cli.arguments import tokens
from support.model_steps import QWEN3_06B, TINY, Step, distance, time_step
from support.runner import Run, benchmark, count, switch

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


def compare(
    run: Run, models: dict[Way, Any], prompt: Tensor, completions: Tensor, rounds: int
) -> None:
    for way, model in models.items():  # This compiles the kernels. One copy is like the next.
        way(model, prompt, completions if way is shared else completions[:1])
    steps: dict[Way, list[Step]] = {way: [] for way in models}
    for _ in range(rounds):
        for way, model in models.items():
            steps[way].append(time_step(model, partial(way, model, prompt, completions)))

    seconds = {way: statistics.median(x.seconds for x in found) for way, found in steps.items()}
    for way in models:
        run.row(way.__name__, seconds=seconds[way], over_shared=seconds[way] / seconds[shared])
    for field in ("output", "gradient"):
        true, *found = (getattr(steps[way][0], field) for way in (stock, shared, copies))
        error, rounding = (distance(x, true) for x in found)
        run.require(f"{field}'s error", error, at_most=MOST_ERROR * rounding)
    speed_up = min(seconds[copies], seconds[stock]) / seconds[shared]
    run.require("speed-up", speed_up, at_least=LEAST_SPEED_UP)


@benchmark(__doc__, ["qwen3"], autograd_thread=True)
@click.option("--prompt", type=tokens, default="16k", metavar="TOKENS", help="Its length.")
@count("--completions", default=8, help="Their number.")
@click.option("--length", type=tokens, default="1k", metavar="TOKENS", help="Of each completion.")
@count("--rounds", default=2, help="Timed runs of each way.")
@switch("--small", help="Use a tiny model, to try the script on a CPU.")
def main(run: Run, prompt: int, completions: int, length: int, rounds: int, small: bool) -> None:
    shape = TINY if small else QWEN3_06B
    plain = shape.model(run.device)
    enabled = copy.deepcopy(plain)
    hf.enable(enabled)
    ids = torch.randint(shape.vocab_size, (prompt,), device=run.device)
    rows = torch.randint(shape.vocab_size, (completions, length), device=run.device)
    run.say(f"A prompt of {prompt}, and {completions} completions of {length}.")
    models: dict[Way, Any] = {shared: enabled, copies: enabled, stock: plain}
    run.each(lambda _: compare(run, models, ids, rows, rounds))


if __name__ == "__main__":
    main()
