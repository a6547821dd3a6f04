"""Fine-tune a Hugging Face model on text files, with FSDP2, packing and a ring.

torchrun --nproc-per-node 8 scripts/finetune.py Qwen/Qwen3-0.6B books/ --out tuned
"""

import hashlib
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

from ring_attention import checkpoint, hf
from ring_attention.checkpointing import keep_attention
from ring_attention.launch import World, launch
from ring_attention.text import read_texts

WHOLE = StateDictOptions(full_state_dict=True, cpu_offload=True)  # Rank 0 gathers the whole state.
POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.argument("name")
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The folder for the tuned model and its checkpoint.",
)
@click.option(
    "--seq-len", type=click.IntRange(min=2), default=32768, help="The number of tokens in a row."
)
@click.option(
    "--batch-size",
    type=POSITIVE,
    show_default="one for each ring",
    help="The number of rows in a step.",
)
@click.option(
    "--ring-size", type=POSITIVE, show_default="all ranks", help="The number of ranks in a ring."
)
@click.option("--steps", type=POSITIVE, default=1000, help="Stop after this step.")
@click.option("--lr", type=click.FloatRange(min=0), default=2e-5, help="The learning rate.")
@click.option(
    "--warmup",
    type=POSITIVE,
    default=20,
    help="The number of steps over which the learning rate rises.",
)
@click.option(
    "--save-every", type=POSITIVE, default=100, help="The number of steps between checkpoints."
)
@click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where to compute."
)
def main(device: str, **options: Any) -> None:
    """Fine-tune the model NAME on the files and folders PATHS. Each file is a document.

    Run the same command again to resume.
    """
    try:
        with launch(device) as world:
            finetune(world, **options)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error


def finetune(
    world: World,
    name: str,
    paths: list[str],
    out: Path,
    seq_len: int,
    batch_size: int | None,
    ring_size: int | None,
    steps: int,
    lr: float,
    warmup: int,
    save_every: int,
) -> None:
    mesh = world.mesh(ring_size)
    group, rings, ring_index = None, 1, 0
    if mesh is not None:
        group, rings, ring_index = mesh["ring"], mesh["data"].size(), mesh["data"].get_local_rank()
    batch_size = batch_size or rings
    if batch_size % rings:
        raise ValueError(f"--batch-size is {batch_size}. Use a multiple of the {rings} rings.")

    path = out / "checkpoint.pt"
    with world.together():
        texts = read_texts(paths, world.say)
        tokenizer = AutoTokenizer.from_pretrained(name)
        rows = pack(tokenizer, texts, seq_len)
        if world.rank == 0:
            checkpoint.check_writable(path)
    settings = {"model": name, "seq_len": seq_len, "batch_size": batch_size}
    run = {"settings": settings, "text": hashlib.sha256(rows.numpy().data).hexdigest()[:12]}
    world.agree(**run, resuming=path.exists())

    model = load_model(world, name)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    done = resume(path, run, model, optimizer) if path.exists() else 0
    world.say(f"{len(rows):,} rows of {seq_len:,} tokens; {done} of {steps} steps are done.")

    bar = tqdm(range(done + 1, steps + 1), initial=done, total=steps, disable=world.rank > 0)
    for step in bar:
        own_rows = draw(rows, step, batch_size)[ring_index::rings]
        ids, positions = own_rows.to(world.device).unbind(1)
        batch = hf.shard_batch({"input_ids": ids, "position_ids": positions}, group)
        with torch.autocast(world.device.type, torch.bfloat16, enabled=world.device.type == "cuda"):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = lr * min(1, step / warmup)
        optimizer.step()
        optimizer.zero_grad()

        loss = loss.detach() / world.size
        if world.size > 1:
            dist.all_reduce(loss)
        bar.set_postfix(loss=f"{loss.item():.4f}")
        if step % save_every == 0 or step == steps:
            weights, moments = get_state_dict(model, optimizer, options=WHOLE)
            if world.rank == 0:
                checkpoint.save(path, {**run, "step": step, "model": weights, "optimizer": moments})

    weights = get_model_state_dict(model, options=WHOLE)
    if world.rank == 0:
        model.save_pretrained(out, state_dict=weights)
        tokenizer.save_pretrained(out)
    world.say(f"Saved the model in '{out}'.")


def pack(tokenizer: Any, texts: list[str], seq_len: int) -> Tensor:
    """The documents end to end, as `(rows, 2, seq_len)`: tokens, and positions that restart."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    documents = [torch.tensor(tokenizer(text, verbose=False).input_ids + end) for text in texts]
    ids = torch.cat(documents)
    if len(ids) < seq_len:
        raise ValueError(
            f"The text has {len(ids):,} tokens, and a row takes {seq_len:,}. "
            "Add text, or lower --seq-len."
        )
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    ids, positions = (x.unfold(0, seq_len, seq_len) for x in (ids, positions))
    # A document that runs on from the row before starts afresh.
    return torch.stack([ids, positions.minimum(torch.arange(seq_len))], dim=1)


def draw(rows: Tensor, step: int, count: int) -> Tensor:
    """The rows of `step`. Each epoch is shuffled, the same way on any ranks and after a restart."""
    places = (divmod(i, len(rows)) for i in range((step - 1) * count, step * count))
    return rows[[int(shuffled(len(rows), epoch)[place]) for epoch, place in places]]


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def load_model(world: World, name: str) -> Any:
    """The model with ring attention, activation checkpointing and, on several ranks, FSDP2."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    hf.enable(model, require_ring=True)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": keep_attention})
    if world.size == 1:
        return model.to(world.device)
    # FSDP shards over all ranks, within rings and across them.
    everyone = world.flat_mesh()
    for layer in [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=everyone)
    return fully_shard(model, mesh=everyone)


def resume(path: Path, run: dict[str, Any], model: Any, optimizer: Optimizer) -> int:
    """Load the checkpoint of `run` at `path`, and return its step."""
    state = checkpoint.load(path)
    if (before := {key: state[key] for key in run}) != run:
        raise ValueError(f"'{path}' continues {before}, but this is {run}. Use another --out.")
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(full_state_dict=True),
    )
    return state["step"]


if __name__ == "__main__":
    main()
