"""DeepSpeed's ZeRO on a ring of two, against one process without DeepSpeed."""

import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import accelerate
import transformers
from accelerate.utils.deepspeed import DummyScheduler
from torch.utils.data import DataLoader

from gradients import assert_same, weights
from ring_attention import hf
from tiny_models import as_under_torchrun, make_model, make_tokenizer, tokens
from trainer_runs import SAMPLES, collate, forget_deepspeed, make_trainer, outcome, zero_config

LIMIT = 1e-4  # DeepSpeed has no float64.
IDS = [{"input_ids": sample["input_ids"]} for sample in SAMPLES]


def _trainer(folder, config=None, settings=(), model=dict, **options):
    forget_deepspeed()
    settings = {"max_grad_norm": 3, **dict(settings)}
    if config:
        settings |= {"deepspeed": config, "use_cpu": False}
    options["optimizer_cls_and_kwargs"] = torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}
    kind, made = hf.RingTrainer if config else transformers.Trainer, make_model(**model())
    return make_trainer(
        kind, folder, 4, settings=settings, model=made, dtype=torch.float32, **options
    )


def _trained_and_resumed(folder, config=None):
    first = _trainer(folder, config)
    found = [outcome(first), outcome(_trainer(folder, config), f"{folder}/checkpoint-3")]
    if config:
        assert first.model_wrapped.zero_optimization_stage() == config["zero_optimization"]["stage"]
    forget_deepspeed()
    saved = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-4")
    return [*found, weights(saved)]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_trainer_accumulates_evaluates_and_resumes(deepspeed_ranks, tmp_path, stage):
    expected = _trained_and_resumed(tmp_path / "one")
    run = as_under_torchrun, _trained_and_resumed, tmp_path / "ring", zero_config(stage)
    for found in deepspeed_ranks.run(2, *run, deadline=300):
        for own, theirs in zip(found, expected, strict=True):
            assert_same(own, theirs, LIMIT)


def _without_logits(folder, tied, config=None):
    """One rank's shard may have no labels at all, since only the last tokens have any."""

    def label_the_end(samples):
        batch = collate(samples)
        batch["labels"][:, :-2] = -100
        return batch

    trainer = _trainer(
        folder,
        config,
        {"gradient_checkpointing": True, "save_strategy": "no", "max_steps": 3},
        lambda: {"tie_word_embeddings": tied},
        data_collator=label_the_end,
        compute_metrics=None,
    )
    start = weights(trainer.model)
    with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as whole:
        trainer.train()
        found = {"loss": torch.tensor(trainer.evaluate()["eval_loss"])}
    assert whole.called == (config is None)
    return found | {name: x - start[name] for name, x in weights(trainer.model).items()}


@pytest.mark.parametrize(("stage", "tied"), [(2, True), (3, True), (3, False)])
def test_the_loss_needs_no_whole_logits(deepspeed_ranks, tmp_path, stage, tied):
    expected = _without_logits(tmp_path, tied)
    run = as_under_torchrun, _without_logits, tmp_path, tied, zero_config(stage)
    for found in deepspeed_ranks.run(2, *run):
        assert_same(found, expected, LIMIT)


def _loop(by_steps, stage=None):
    """An epoch of four micro-batches, of which the last is a step by itself."""
    forget_deepspeed()
    model = make_model()
    start, optimizer = weights(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = DataLoader(IDS, 4, collate_fn=collate)
    if stage is None:
        for step in (list(loader)[:3], list(loader)[3:]):
            count = sum((batch["labels"][:, 1:] != -100).sum() for batch in step)
            for batch in step:
                loss = model(**batch, num_items_in_batch=count if by_steps else None).loss
                (loss if by_steps else loss / 3).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    else:
        plugin = accelerate.DeepSpeedPlugin(zero_config(stage, gradient_clipping=0))
        accelerator = hf.RingAccelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=3)
        hf.enable(model)
        engine, *prepared, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        batches = iter(loader)
        while step := list(itertools.islice(batches, 3 if by_steps else 1)):
            shards = (
                accelerator.shard_batches(step) if by_steps else [accelerator.shard_batch(*step)]
            )
            for shard in shards:
                with accelerator.accumulate(engine):
                    accelerator.backward(hf.loss(engine, shard))
                    for stepped in prepared:
                        stepped.step()
    found = {"rate": torch.tensor(scheduler.get_last_lr())}
    return found | {name: x - start[name] for name, x in weights(model).items()}


@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_an_accelerators_loop_matches_one_process(deepspeed_ranks, stage, by_steps):
    expected = _loop(by_steps)
    for found in deepspeed_ranks.run(2, as_under_torchrun, _loop, by_steps, stage):
        assert_same(found, expected, LIMIT)


def _length_of_deepspeeds_schedule(ring_size):
    forget_deepspeed()
    automatic = "warmup_min_lr warmup_max_lr warmup_num_steps total_num_steps"
    schedule = {"type": "WarmupDecayLR", "params": dict.fromkeys(automatic.split(), "auto")}
    plugin = accelerate.DeepSpeedPlugin(zero_config(2, scheduler=schedule))
    accelerator, model = (
        hf.RingAccelerator(deepspeed_plugin=plugin, ring_size=ring_size),
        make_model(),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = DummyScheduler(optimizer, total_num_steps=12, warmup_num_steps=2)
    engine, *_ = accelerator.prepare(model, optimizer, scheduler, DataLoader(IDS, 4))
    return engine.lr_scheduler.total_num_steps


@pytest.mark.parametrize(("ring_size", "steps"), [(1, 6), (2, 12)])
def test_deepspeeds_own_schedule_counts_rings(deepspeed_ranks, ring_size, steps):
    run = as_under_torchrun, _length_of_deepspeeds_schedule, ring_size
    assert deepspeed_ranks.run(2, *run) == [steps] * 2


def _refusals(folder):
    for name, more in {
        "autotp_size": {"tensor_parallel": {"autotp_size": 2}},
        "autoep_size": {"expert_parallel": {"enabled": True, "autoep_size": 2}},
        "sequence_parallel_size": {"sequence_parallel_size": 2},
    }.items():
        with pytest.raises(ValueError, match=f"does not support DeepSpeed's {name}"):
            _trainer(folder, zero_config(2, **more))


def test_deepspeeds_other_parallelisms_are_refused_by_name(deepspeed_ranks, tmp_path):
    deepspeed_ranks.run(2, as_under_torchrun, _refusals, tmp_path)


@mock.patch.dict(os.environ, CI="1")  # TRL then sends no telemetry.
def _fine_tuned(folder, config=None):
    """The arguments come first, so that ZeRO-3 partitions the model as it is loaded."""
    import datasets
    import peft
    import trl

    forget_deepspeed()
    settings = {"deepspeed": config} if config else {"use_cpu": True}
    settings |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "logging_steps": 1}
    args = trl.SFTConfig(folder, bf16=False, gradient_accumulation_steps=2, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    kind = type("Trainer", (hf.RingTrainer, trl.SFTTrainer), {}) if config else trl.SFTTrainer
    data = datasets.Dataset.from_list([{"input_ids": x["input_ids"].tolist()} for x in IDS])
    trainer = kind(model, args, train_dataset=data, processing_class=make_tokenizer())
    start = weights(model)
    trainer.train()
    logged = trainer.state.log_history[1]
    found = {name: torch.tensor(logged[name]) for name in ("loss", "entropy", "num_tokens")}
    return found | {n: x - start[n] for n, x in weights(model).items() if "lora" in n}


def test_trls_sft_with_lora_on_a_model_that_is_loaded_in_parts(deepspeed_ranks, tmp_path):
    pytest.importorskip("trl")
    peft = pytest.importorskip("peft")
    make_model().save_pretrained(tmp_path / "model")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    lora.task_type = "CAUSAL_LM"
    peft.get_peft_model(make_model(), lora).save_pretrained(tmp_path / "adapter")
    expected = _fine_tuned(tmp_path)
    for found in deepspeed_ranks.run(2, as_under_torchrun, _fine_tuned, tmp_path, zero_config(3)):
        assert_same(found, expected, LIMIT)


def _evaluated_first(folder):
    trainer = _trainer(folder, zero_config(3))
    loss = trainer.evaluate()["eval_loss"]
    with pytest.raises(ValueError, match="eval_on_start=True"):
        trainer.train()
    trainer = _trainer(folder, zero_config(3), {"eval_on_start": True, "max_steps": 1})
    trainer.train()
    return [loss, trainer.state.log_history[0]["eval_loss"]]


def test_zero_3_evaluates_without_training_but_cannot_train_after_that(deepspeed_ranks, tmp_path):
    expected = _trainer(tmp_path).evaluate()["eval_loss"]
    for found in deepspeed_ranks.run(2, as_under_torchrun, _evaluated_first, tmp_path):
        assert found == pytest.approx([expected] * 2, rel=LIMIT)


def _generated_by_each_rank():
    forget_deepspeed()
    model, rank = make_model().eval(), dist.get_rank()
    options = {"input_ids": tokens(1, 6, seed=rank), "max_new_tokens": 2 + 3 * rank}
    expected = model.generate(**options)
    plugin = accelerate.DeepSpeedPlugin(zero_config(3, train_micro_batch_size_per_gpu=1))
    accelerator = hf.RingAccelerator(deepspeed_plugin=plugin, ring_size=1)
    hf.enable(model)
    engine, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    engine.eval()
    found = hf.generate(engine, group=accelerator.rings.group, **options)
    return torch.equal(found, expected)


def test_a_ring_that_has_finished_generating_goes_on_gathering_weights(deepspeed_ranks):
    assert all(deepspeed_ranks.run(2, as_under_torchrun, _generated_by_each_rank))
