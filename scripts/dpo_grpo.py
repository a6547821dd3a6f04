"""One DPO step and one GRPO step on a long prompt, which a ring reads once for all its answers.

torchrun --nproc-per-node 8 scripts/dpo_grpo.py Qwen/Qwen3-0.6B prompt.txt "In Paris." "In Rome."
"""

import copy
from typing import Any

import click
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ring_attention import hf
from ring_attention.cli.arguments import NumberRange, explaining_errors
from ring_attention.launch import DEVICES, launch
from ring_attention.text import read_texts

DPO_BETA, KL_WEIGHT = 0.1, 0.04
Ids = list[int]


def scores(policy: Any, reference: Any, prompt: Ids, answers: list[Ids]) -> list[Tensor]:
    """For each answer's tokens, the policy's log-probabilities less the reference's."""
    with torch.no_grad():
        (fixed,) = hf.completion_log_probs(reference, [prompt], [answers])
    (own,) = hf.completion_log_probs(policy, [prompt], [answers])
    return [x - y for x, y in zip(own, fixed, strict=True)]


def dpo_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    return -F.logsigmoid(DPO_BETA * (chosen.sum() - rejected.sum()))


def grpo_loss(samples: list[Tensor], rewards: Tensor) -> Tensor:
    """The samples come from the policy as it is, so their ratios are 1 and need no clipping."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    losses = [
        (KL_WEIGHT * ((-x).expm1() + x) - advantage * (x - x.detach()).exp()).mean()
        for x, advantage in zip(samples, advantages.tolist(), strict=True)
    ]
    return torch.stack(losses).mean()


def sample(model: Any, prompt: Ids, count: int, length: int, end: int | None) -> list[Ids]:
    """Answers drawn from the model's own distribution, each up to its first `end`."""
    ids = torch.tensor([prompt], device=model.device)
    options: dict[str, Any] = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    options |= {"repetition_penalty": 1.0, "min_p": None}  # A checkpoint may have its own.
    options |= {"num_return_sequences": count, "max_new_tokens": length, "eos_token_id": end}
    rows = hf.generate(model.eval(), ids, torch.ones_like(ids), **options)[:, len(prompt) :]
    model.train()
    return [row[: row.index(end) + 1] if end in row else row for row in rows.tolist()]


@click.command(context_settings={"show_default": True})
@click.argument("name")
@click.argument("path")
@click.argument("chosen")
@click.argument("rejected")
@click.option("--samples", type=click.IntRange(2), default=4, help="The answers that GRPO draws.")
@click.option("--length", type=click.IntRange(1), default=32, help="The most tokens in each.")
@click.option("--lr", type=NumberRange(0, 1), default=1e-6, help="The learning rate.")
@click.option("--device", type=click.Choice(DEVICES), default="auto", help="Where to compute.")
def main(name: str, path: str, chosen: str, rejected: str, **options: Any) -> None:
    """Teach the model NAME to answer the text in PATH with CHOSEN, and not with REJECTED.

    This is an example to copy from, and saves nothing.
    """
    with (
        explaining_errors("Use more ranks or fewer --samples."),
        launch(options["device"]) as world,
    ):
        with world.together():
            tokenizer = AutoTokenizer.from_pretrained(name)
            prompt = tokenizer.encode("\n".join(read_texts([path], world.say)))
        pair = [tokenizer.encode(text, add_special_tokens=False) for text in (chosen, rejected)]

        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        hf.enable(model.to(world.device))
        reference = copy.deepcopy(model).eval()
        hf.save_memory(model, offload=False)
        policy = DistributedDataParallel(model.train()) if world.size > 1 else model.train()
        optimizer = torch.optim.AdamW(model.parameters(), options["lr"], weight_decay=0.0)
        on_gpu = world.device.type == "cuda"
        in_bf16 = torch.autocast(world.device.type, torch.bfloat16, enabled=on_gpu)

        def step(kind: str, loss: Tensor) -> None:
            loss.backward()  # Each rank has the same loss, and it needs no correction.
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            world.say(f"{kind}: loss {loss.item():.4f}, gradient's norm {norm:.4f}")

        with in_bf16:
            loss = dpo_loss(*scores(policy, reference, prompt, pair))
        step("DPO", loss)

        torch.manual_seed(0)
        end = tokenizer.eos_token_id
        with in_bf16:
            answers = sample(model, prompt, options["samples"], options["length"], end)
        # Put your own reward here. This one counts the chosen answer's tokens that occur.
        rewards = torch.tensor([float(len({*answer} & {*pair[0]})) for answer in answers])
        with in_bf16:
            loss = grpo_loss(scores(policy, reference, prompt, answers), rewards)
        step(f"GRPO, with rewards {rewards.tolist()}", loss)


if __name__ == "__main__":
    main()
