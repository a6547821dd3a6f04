"""A run of `ring-attention finetune`: a Hugging Face model with FSDP2, packing and a ring."""

from types import SimpleNamespace
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoTokenizer

from ring_attention import hf
from ring_attention.checkpoint import RunFolder, base_model
from ring_attention.checkpoint.export import Adapters, check_destination, export
from ring_attention.cli import finetune_model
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
        config = finetune_model.read_config(args.name)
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
        model = finetune_model.build(args.name, config)
    model, run["base"], original = finetune_model.load(world, model, args)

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

    tuned = original or Adapters(model)
    for key, weight in finetune_model.whole_weights(model, only_trained=bool(args.lora_rank)):
        if world.rank == 0:
            tuned.update(key, weight)
    if world.rank == 0:
        export(args.out, tuned, tokenizer)
    world.say(f"Saved the model in '{args.out}'.")
