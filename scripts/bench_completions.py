"""Scoring the completions of one long prompt, forward and backward, in Qwen3-0.6B's shape.

\b
shared  hf.completion_log_probs, which computes the prompt once.
copies  hf.log_probs on each completion in turn, with its own copy of the prompt.
stock   Those copies through transformers' sdpa, with the completion's logits alone.

The case "grpo" times the loss and the backward pass of TRL's GRPOTrainer on those completions, as
one micro-batch, with and without hf.RingTrainer. Both checkpoint layers, as TRL does by default.

The weights are random, in bf16, and in the case "qwen3" nothing is checkpointed.
"""

import copy
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention import hf
from ring_attention.cli.arguments import tokens
from ring_attention.patching import checkpoint_layers
from support.model_steps import GRADIENT_LIMIT, QWEN3_06B, TINY, Step, distance, time_step
from support.runner import Run, benchmark, count, switch

LEAST_SPEED_UP = 4  # Over the faster way with copies.
MOST_ERROR = 2  # The distance of "shared" from "stock", over that of "copies", which is rounding.
MOST_OF_TRLS_TIME = 1 / 3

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


def grpo_step(
    model: Any, bases: tuple[type, ...], prompt: Tensor, rows: Tensor
) -> Callable[[], Tensor]:
    """The passes of a trainer with these `bases`, for completions that it has already rewarded."""
    import datasets
    import tokenizers
    import transformers
    import trl

    os.environ["CI"] = "1"  # TRL then sends nothing.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}))
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=len(rows),
            num_generations=len(rows),
            use_cpu=not rows.is_cuda,
            bf16=False,  # The weights are, so nothing needs casting.
            report_to=[],
        )
        trainer = type("Trainer", (*bases, trl.GRPOTrainer), {})(
            model,
            reward_funcs=len,
            args=args,
            train_dataset=datasets.Dataset.from_dict({"prompt": [""]}),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="<end>"
            ),
        )
    checkpoint_layers(model)  # `train()` would do these two.
    trainer.current_gradient_accumulation_steps = 1
    prompts = prompt.expand(len(rows), -1)
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": rows,
        "completion_mask": torch.ones_like(rows),
        "advantages": torch.linspace(-1, 1, len(rows), device=rows.device),
        "num_items_in_batch": torch.tensor(rows.numel(), device=rows.device),
    }
    return lambda: _backward(trainer.compute_loss(model, inputs))


def compare_grpo(run: Run, plain: Any, prompt: Tensor, completions: Tensor, rounds: int) -> None:
    steps: dict[str, list[Step]] = {"RingTrainer": [], "stock TRL": []}
    models = copy.deepcopy(plain), copy.deepcopy(plain)
    pairs = zip(models, ((hf.RingTrainer,), ()), strict=True)
    passes = [grpo_step(model, bases, prompt, completions) for model, bases in pairs]
    for _ in range(1 + rounds):  # The first round compiles the kernels.
        for found, model, step in zip(steps.values(), models, passes, strict=True):
            found.append(time_step(model, step))

    ours, theirs = (statistics.median(x.seconds for x in found[1:]) for found in steps.values())
    for name, seconds in zip(steps, (ours, theirs), strict=True):
        run.row(name, seconds=seconds, of_stock=seconds / theirs)
    error = distance(*(found[0].gradient for found in steps.values()))
    run.require("gradient's error", error, at_most=GRADIENT_LIMIT)
    run.require("share of TRL's time", ours / theirs, at_most=MOST_OF_TRLS_TIME)


@benchmark(__doc__, ["qwen3", "grpo"], autograd_thread=True)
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
    cases = {"qwen3": partial(compare, run, models), "grpo": partial(compare_grpo, run, plain)}
    run.each(lambda case: cases[case](ids, rows, rounds))


if __name__ == "__main__":
    main()
