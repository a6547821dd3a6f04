"""A run of `ring-attention finetune`: a Hugging Face model with FSDP2, packing and a ring."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

from ring_attention import hf
from ring_attention.checkpoint import RunFolder, base_model
from ring_attention.checkpoint.export import Original, check_destination, export
from ring_attention.cli.loop import Trainer
from ring_attention.launch import World
from ring_attention.text import Corpus


def tune(world: World, args: SimpleNamespace) -> None:
    """Train or resume with the command's options, `args`, and export the model."""
    mesh = world.mesh(args.ring_size)
    group, rings, ring_index = None, 1, 0
    if mesh is not None:
        group, rings, ring_index = mesh["ring"], mesh["data"].size(), mesh["data"].get_local_rank()
    batch_size, steps = args.batch_size or rings, args.steps
    if batch_size % rings:
        raise ValueError(f"--batch-size is {batch_size}. Use a multiple of the {rings} rings.")

    folder = RunFolder(world, args.out, base_model.comparable)
    with world.together():
        check_destination(args.out, args.name, folder.has_checkpoint)
    raw = args.raw or folder.has_single_file  # A run that wrote checkpoint.pt read no records.
    with world.together():
        tokenizer = AutoTokenizer.from_pretrained(args.name)
        rows = Corpus(
            tokenizer, args.paths, args.seq_len, column=args.column, raw=raw, note=world.say
        )
    settings = {"model": args.name, "seq_len": args.seq_len, "batch_size": batch_size}
    if args.lora_rank:
        settings["lora_rank"] = args.lora_rank
    run: dict[str, Any] = {"settings": settings, "text": rows.digest}
    world.agree(**run, steps=steps, lr=args.lr, warmup=args.warmup, save_every=args.save_every)

    with world.together():
        model = load_model(args.name)
        original = Original(args.name, model) if world.rank == 0 and not args.lora_rank else None
    run["base"] = base_model.describe(world, args.name, model)
    model = prepare(world, model, args)

    def batch(step: int) -> dict[str, torch.Tensor]:
        return rows.batch(range((step - 1) * batch_size, step * batch_size)[ring_index::rings])

    def loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        batch = {name: x.to(world.device) for name, x in batch.items()}
        shard = hf.shard_batch(batch, group, peer_memory=args.peer_memory)
        with torch.autocast(world.device.type, torch.bfloat16, enabled=world.device.type == "cuda"):
            return hf.loss(model, shard)

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    trainer = Trainer(
        world=world,
        model=model,
        optimizer=torch.optim.AdamW(trained, weight_decay=0.0),
        batch=batch,
        loss=loss,
        store=folder,
        run=run,
        if_diverged="Nothing was saved since the last checkpoint, which is as it was. Run this "
        "again with a lower --lr.",
    )
    trainer.resume()
    done = trainer.step
    world.say(f"{len(rows):,} rows of {args.seq_len:,} tokens; {done} of {steps} steps are done.")
    reports = trainer.train(steps, args.lr, args.warmup, args.save_every)
    bar = tqdm(reports, initial=done, total=steps, disable=world.rank > 0)
    for report in bar:
        bar.set_postfix(loss=f"{report.loss:.4f}")

    on_rank_0 = StateDictOptions(
        full_state_dict=True, cpu_offload=True, ignore_frozen_params=bool(args.lora_rank)
    )
    weights = get_model_state_dict(model, options=on_rank_0)
    if world.rank == 0:
        export(args.out, original or model, weights, tokenizer)
    world.say(f"Saved the model in '{args.out}'.")


def load_model(name: str) -> Any:
    torch.manual_seed(0)  # A weight that the files lack must be the same at every start.
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    if hasattr(model, "peft_config"):
        raise ValueError(
            f"'{name}' holds adapters. Merge them first, with peft's merge_and_unload. To "
            "resume their run, repeat its command with more --steps."
        )
    return model


def prepare(world: World, model: Any, args: SimpleNamespace) -> Any:
    """The model with ring attention, activation checkpointing and, on several ranks, FSDP2."""
    hf.enable(model, require_ring=True)
    hf.save_memory(model, offload=args.save_memory, mlp_tiles=args.mlp_tiles)
    if args.lora_rank:
        model = with_lora(model, args.lora_rank)
    if world.size == 1:
        return model.to(world.device)
    # FSDP shards over all ranks, within rings and across them.
    everyone = world.flat_mesh()
    for layer in [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=everyone)
    return fully_shard(model, mesh=everyone)


def with_lora(model: Any, rank: int) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise ValueError("--lora-rank needs peft. Run: pip install peft") from None
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]):  # All ranks must draw the same adapters.
        torch.default_generator.manual_seed(0)
        return get_peft_model(model, config)
