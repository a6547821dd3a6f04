"""A run of `ring-attention finetune`: a Hugging Face model with FSDP2, packing and a ring."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ring_attention.checkpoint import RunFolder, base_model
from ring_attention.checkpoint.export import Adapters, Original, check_destination, export
from ring_attention.cli import finetune_log, finetune_model, finetune_rope
from ring_attention.cli.finetune_step import Share, make_optimizer
from ring_attention.cli.fit.bound import refuse_what_cannot_fit
from ring_attention.cli.fit.job import Job
from ring_attention.cli.loop import Schedule, Trainer
from ring_attention.launch import World
from ring_attention.text import Corpus, EndToEndCorpus

_PACKINGS = {kind.packing: kind for kind in (EndToEndCorpus, Corpus)}
_WARMUP = 20
_STEPS_OF_PACKING_1 = 1000  # The default of the release that started such runs.
_KEEPS_OLD_ROWS = (
    "This run keeps the rows of version 0.1.0, which drops and cuts text, ignores the weights of "
    "answers, and may garble parts and tool calls. A run in another --out does none of that."
)
_MUST_AGREE = (
    "accumulate",
    "ring_size",
    "save_every",
    "eval_every",
    "show_rows",
    "compile",
    "mlp_tiles",
)


def tune(world: World, args: SimpleNamespace) -> None:
    """Train or resume with the command's options, `args`, and export the model."""
    world.agree(**{name: vars(args)[name] for name in _MUST_AGREE})
    share, folder = _share(world, args), RunFolder(world, args.out, base_model.comparable)
    with world.together():
        check_destination(args.out, args.name, folder.has_checkpoint)
        if args.tensorboard:
            finetune_log.check_tensorboard()
        saved = folder.saved_run()
        kind, settings = _packing(args, saved), _settings(args, share, saved)
        _check_apart(args.paths, args.held_out)
        if kind is Corpus:  # Packing 1 skips a checkpoint's files, and its run has begun.
            _check_written_outside(args)
        config = finetune_model.read_config(args.name)
        context = finetune_rope.choose(config, args.seq_len, args.rope, folder.has_checkpoint)
        model = finetune_model.build(args.name, context.config)
        tokenizer = finetune_model.read_tokenizer(args.name, model)
    if not (folder.has_checkpoint or args.show_rows):
        refuse_what_cannot_fit(world, model, _job(share, args))

    raw = args.raw or folder.has_single_file  # A run that wrote checkpoint.pt read no records.
    read = partial(_read, world, tokenizer, args, context, finetune_model.vocabulary(model), raw)
    rows = read(kind, args.paths, "Data")
    held_out = read(Corpus, args.held_out, "Held out") if args.held_out else None
    if kind is EndToEndCorpus:
        world.say(_KEEPS_OLD_ROWS)
    if held_out:
        _check_unseen(world, held_out, rows)
    if args.show_rows:
        for line in finetune_log.marked_rows(rows, args.show_rows, tokenizer):
            world.say(line)
        return
    run: dict[str, Any] = {"settings": settings, "text": rows.digest, "packing": kind.packing}
    steps, schedule = _plan(args, rows, share.batch_size)
    world.agree(**run, steps=steps, **schedule._asdict(), held_out=held_out and held_out.digest)
    if folder.has_checkpoint and folder.saved_step() < steps:  # Or else it only exports.
        refuse_what_cannot_fit(world, model, _job(share, args))

    # Adapters alone would be loaded onto the model with the settings that it had.
    is_exported_whole = context.is_changed or not args.lora_rank
    model, run["base"], original, is_compiled = finetune_model.load(
        world, model, args, context.config if is_exported_whole else None
    )
    has_router_loss = getattr(config.get_text_config(), "output_router_logits", False)
    share = replace(share, is_compiled=is_compiled, has_router_loss=has_router_loss)
    trainer = Trainer(
        world=world,
        model=model,
        optimizer=make_optimizer(model, fused=kind is not EndToEndCorpus),
        batch=partial(share.batches, rows),
        losses=partial(share.losses, model),
        store=folder,
        run=run,
        if_diverged="Nothing was saved since the last checkpoint, which is as it was. Run this "
        "again with a lower --lr.",
        seed=args.seed,
    )
    trainer.resume()
    world.say(
        f"{len(rows):,} rows of {args.seq_len:,} tokens; {trainer.step} of {steps} steps are done."
    )
    if steps < (epoch := rows.steps_per_epoch(share.batch_size)):
        world.say(f"--steps ends the run before it has seen every row, which takes {epoch:,}.")
    _train(trainer, steps, schedule, share, held_out, args)
    if context.is_changed:  # With `truncation=True`, it would cut texts at the old limit.
        tokenizer.model_max_length = max(tokenizer.model_max_length, args.seq_len)
    _export(world, model, original, tokenizer, args)


def _share(world: World, args: SimpleNamespace) -> Share:
    group, ring, rings = None, 0, 1
    if (mesh := world.mesh(args.ring_size)) is not None:
        group, ring, rings = mesh["ring"], mesh["data"].get_local_rank(), mesh["data"].size()
    least = rings * args.accumulate
    if (batch_size := args.batch_size or least) % least:
        raise ValueError(
            f"--batch-size is {batch_size}. Use a multiple of {least}, which is the {rings} rings "
            f"times --accumulate {args.accumulate}."
        )
    return Share(world, batch_size, args.accumulate, group, ring, rings, args.peer_memory)


def _check_apart(paths: Sequence[str], held_out: Sequence[str]) -> None:
    for pair in product(filter(None, paths), filter(None, held_out)):
        outer, inner = sorted(Path(name).resolve() for name in pair)
        if inner.is_relative_to(outer):
            raise ValueError(
                f"--held-out '{pair[1]}' overlaps '{pair[0]}', which is learnt from. Move it "
                "elsewhere, or name only the other files."
            )


def _check_written_outside(args: SimpleNamespace) -> None:
    """What the run writes would be read as data by the command that resumes it."""
    written = {"--out": args.out, "--tensorboard": args.tensorboard}
    for name, (option, target) in product((*args.paths, *args.held_out), written.items()):
        source = Path(name).resolve()
        if name and target and target.resolve().is_relative_to(source):
            parts = target.resolve().relative_to(source).parts
            if not any(part.startswith(".") for part in parts):  # Hidden folders are not read.
                raise ValueError(
                    f"{option} '{target}' lies in '{name}', so its files would be taken for data "
                    "when the run resumes. Use a folder elsewhere, or name the data's files."
                )


def _check_unseen(world: World, held_out: Corpus, rows: Corpus) -> None:
    """A copy, a link or another name of a data set gets past `_check_apart`."""
    with world.together():
        if (shared := held_out.documents_shared_with(rows)) == held_out.counts.documents:
            raise ValueError("Every held-out document is also learnt from. Hold out other data.")
    if shared:
        world.say(f"{shared:,} of the held-out documents are also learnt from.")


def _job(share: Share, args: SimpleNamespace) -> Job:
    return Job(
        seq_len=args.seq_len,
        ranks=share.world.size,
        ring_size=share.ring_size,
        rows=share.batch_size // (share.rings * share.passes),
        lora_rank=args.lora_rank,
        save_memory=args.save_memory,
        mlp_tiles=args.mlp_tiles,
    )


def _packing(args: SimpleNamespace, saved: dict[str, Any] | None) -> type[Corpus]:
    """A run keeps the packing that it was started with."""
    number = Corpus.packing if saved is None else saved.get("packing", EndToEndCorpus.packing)
    if not isinstance(number, int) or number not in _PACKINGS:
        raise ValueError(
            f"The run in '{args.out}' has packing {number!r}, which this release does not know. "
            "Use the release that saved it."
        )
    return _PACKINGS[number]


def _settings(args: SimpleNamespace, share: Share, saved: dict[str, Any] | None) -> dict[str, Any]:
    """What a checkpoint must match. No format stores an option that is not in use."""
    settings = {"seq_len": args.seq_len, "batch_size": share.batch_size}
    settings |= {"lora_rank": args.lora_rank, "rope": args.rope, "seed": args.seed or None}
    if saved is not None:
        # A single file knows no RoPE or seed. It is compared in full once it has been opened.
        before = saved.get("settings", settings | {"rope": None, "seed": None})
        if args.rope == "keep" and not before.get("rope"):
            settings["rope"] = None  # That is what the run has done so far.
        if changed := [name for name, value in settings.items() if value != before.get(name)]:
            began = " and ".join(_as_option(name, before.get(name)) for name in changed)
            raise ValueError(
                f"The run in '{args.out}' began with {began}. Resume it with that, or use another "
                "--out."
            )
    return {"model": args.name} | {name: value for name, value in settings.items() if value}


def _as_option(name: str, value: Any) -> str:
    option = "--" + name.replace("_", "-")
    return f"'{option} {value}'" if value else f"no {option}"


def _read(
    world: World,
    tokenizer: Any,
    args: SimpleNamespace,
    context: finetune_rope.Context,
    vocabulary: int,
    raw: bool,
    kind: type[Corpus],
    paths: Sequence[str],
    title: str,
) -> Corpus:
    options = {name: vars(args)[name] for name in ("column", "skip_bad", "too_long", "seed")}
    with world.together():
        rows = kind(tokenizer, paths, args.seq_len, raw=raw, note=world.say, **options)
        if context.longest and rows.counts.longest > context.longest:
            raise ValueError(
                f"A document has {rows.counts.longest:,} tokens, and the model has learnt only "
                f"{context.longest:,} positions. Pass --seq-len {context.longest}."
            )
        if (highest := rows.counts.highest_id) >= vocabulary:
            raise ValueError(
                f"The data has the token {tokenizer.decode([highest])!r}, whose id is {highest:,}, "
                f"and the model has only {vocabulary:,} tokens. Remove it from the data, or call "
                "resize_token_embeddings on the model and save that."
            )
    world.say(f"{title}: {finetune_log.summary(rows, args.seq_len)}")
    return rows


def _plan(args: SimpleNamespace, rows: Corpus, batch_size: int) -> tuple[int, Schedule]:
    """The step to stop at, and the learning rate. A run that has only `--steps` may yet go on."""
    if not args.epochs and (args.steps or isinstance(rows, EndToEndCorpus)):
        steps = args.steps or _STEPS_OF_PACKING_1
        return steps, Schedule(args.lr, args.warmup or _WARMUP, args.decay or "none", steps)
    end = (args.epochs or 1) * rows.steps_per_epoch(batch_size)
    warmup = args.warmup or min(_WARMUP, math.ceil(end / 10))
    return min(args.steps or end, end), Schedule(args.lr, warmup, args.decay or "cosine", end)


def _train(
    trainer: Trainer,
    steps: int,
    schedule: Schedule,
    share: Share,
    held_out: Corpus | None,
    args: SimpleNamespace,
) -> None:
    period = args.eval_every or args.save_every
    with closing(finetune_log.Log(trainer.world, trainer.step, steps, args.tensorboard)) as log:
        if held_out:
            log.held_out(trainer.step, share.mean_loss(trainer.model, held_out))
        for report in trainer.train(steps, schedule, args.save_every):
            log.step(report, share.batch_size * args.seq_len)
            if held_out and (report.step % period == 0 or report.step == steps):
                log.held_out(report.step, share.mean_loss(trainer.model, held_out))


def _export(
    world: World, model: Any, original: Original | None, tokenizer: Any, args: SimpleNamespace
) -> None:
    tuned = Adapters(model, original, args.out) if args.lora_rank else original
    for key, weight in finetune_model.whole_weights(model, only_trained=bool(args.lora_rank)):
        if tuned and world.rank == 0:
            tuned.update(key, weight)
    if tuned and world.rank == 0:
        export(args.out, tuned, tokenizer, world.say)
    world.say(f"Saved the model in '{args.out}'.")
