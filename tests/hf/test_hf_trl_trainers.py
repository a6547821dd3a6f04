"""TRL's preference, sampling and distillation trainers on rings, against one stock process."""

import contextlib
import copy
import inspect
import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("trl", minversion="1.21")

import datasets
import peft
import transformers
import trl

from gradients import assert_same, weights
from ring_attention import hf
from ring_attention.patching import checkpoint_function
from tiny_models import as_under_torchrun, fsdp_on_the_cpu, make_model, make_tokenizer, tokens
from trainer_runs import forget_deepspeed, zero_config

_TIMES = ("runtime", "per_second", "_time")
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS = {"family": "qwen3_moe", "experts_implementation": "eager", **_EXPERTS}
HYBRID = {"family": "lfm2", "layer_types": ["conv", "full_attention"]}
ACCUMULATED = {"gradient_accumulation_steps": 2}
PRECOMPUTED = {"precompute_ref_log_probs": True}
SAMPLED = {"max_completion_length": 6, "temperature": 0.7, "max_steps": 2}
GROUPS = {**SAMPLED, "num_generations": 2, "beta": 0.1}


class Case(NamedTuple):
    trainer: str
    settings: dict = {}  # noqa: RUF012
    rings: int = 1
    model: dict = {}  # noqa: RUF012
    extras: str = ""
    ring_size: int = 2


CASES = {
    "DPO": Case("DPO", {**ACCUMULATED, "use_weighting": True, "ld_alpha": 0.5}),
    "DPO, losses that compare rows": Case("DPO", {"loss_type": ["aot", "sft", "ipo"]}, rings=2),
    "DPO, precomputed with LoRA": Case("DPO", PRECOMPUTED, rings=2, extras="LoRA"),
    "DPO, experts": Case("DPO", {"router_aux_loss_coef": 0.5}, rings=2, model=EXPERTS),
    "DPO, a hybrid with FSDP2": Case("DPO", {"sync_ref_model": True}, 1, HYBRID, "FSDP2"),
    "DPO, rings of one rank": Case("DPO", {"max_steps": 3}, 2, {}, "a stream, evaluated first", 1),
    "DPO, without the last batch": Case("DPO", {"dataloader_drop_last": True}, 2, ring_size=1),
    "KTO": Case("KTO", ACCUMULATED, rings=2),
    "KTO, precomputed with FSDP2": Case("KTO", PRECOMPUTED, extras="FSDP2"),
    "Reward": Case("Reward", {"center_rewards_coefficient": 0.1}, rings=2),
    "Reward, a window with LoRA": Case("Reward", {}, 1, {"family": "mistral"}, "LoRA FSDP2"),
    "Reward, an encoder": Case("Reward", {}, rings=2, model={"family": "bert"}),
    "GRPO": Case(
        "GRPO",
        {**GROUPS, **ACCUMULATED, "num_iterations": 2},
        1,
        {},
        "reward model, evaluated first",
    ),
    "GRPO on two rings": Case("GRPO", {**GROUPS, **ACCUMULATED}, rings=2, extras="LoRA"),
    "GRPO, means over a micro-batch": Case(
        "GRPO",
        {**GROUPS, **ACCUMULATED, "loss_type": "bnpo", "entropy_coef": 0.1}
        | {"top_entropy_quantile": 0.5, "cast_lm_head_to_fp32": True},
        rings=2,
        extras="FSDP2",
    ),
    "GRPO, a hybrid": Case("GRPO", {**GROUPS, "mask_truncated_completions": True}, model=HYBRID),
    "RLOO": Case("RLOO", {**GROUPS, **ACCUMULATED}),
    "RLOO, experts": Case("RLOO", {**GROUPS, "router_aux_loss_coef": 0.5}, 2, EXPERTS),
    "Distillation": Case("Distillation", {**SAMPLED, **ACCUMULATED}, extras="LoRA FSDP2"),
    "Distillation, two teachers": Case("Distillation", {**SAMPLED, "beta": 0.5}, 2, {}, "teachers"),
}
_UNGATHERED = {"ds3_gather_for_generation": False, "top_k": 1}
# Each has two ranks: one ring, or two of one rank.
WITH_DEEPSPEED = {
    "DPO": Case("DPO", {**ACCUMULATED, "sync_ref_model": True}, extras="ZeRO-3"),
    "DPO, precomputed with LoRA": Case("DPO", PRECOMPUTED, 2, {}, "ZeRO-3 LoRA", 1),
    "KTO": Case("KTO", PRECOMPUTED | ACCUMULATED, 2, {}, "ZeRO-2 LoRA", 1),
    "Reward": Case("Reward", {}, 2, {}, "ZeRO-3", 1),
    "GRPO": Case("GRPO", GROUPS | ACCUMULATED, extras="ZeRO-3, reward model"),
    "GRPO, sampling in parts": Case("GRPO", GROUPS | _UNGATHERED, 2, {}, "ZeRO-3", 1),
    "RLOO": Case("RLOO", GROUPS | ACCUMULATED, extras="ZeRO-2"),
    "Distillation": Case("Distillation", SAMPLED | ACCUMULATED, extras="ZeRO-3, teachers"),
}


def text(length, seed):
    return " ".join(map(str, tokens(1, length, seed)[0].tolist())) + " "


def records(trainer):
    """With batches of four, the last has one sample, which leaves a second ring none."""
    rows = [{"prompt": text(9 + 5 * i % 7, i)} for i in range(9)]
    for i, row in enumerate(rows):
        chosen, rejected = text(2 + i % 3, 20 + i), text(1 + i % 5, 40 + i)
        if trainer == "KTO":
            row |= {"completion": chosen, "label": i % 3 > 0}
        elif trainer in ("DPO", "Reward"):
            row |= {"chosen": chosen, "rejected": rejected, "margin": i / 9}
        else:
            row |= {"teacher_id": "ab"[i % 3 > 0], "target": 10 + i}
    return datasets.Dataset.from_list(rows)


def closeness(completion_ids, target, log_metric, log_extra, **_):
    log_metric("target", sum(target) / len(target))
    log_extra("target", target)
    return [
        -abs(sum(ids) / len(ids) - x) / 10 for ids, x in zip(completion_ids, target, strict=True)
    ]


async def brevity(completion_ids, **_):
    return [1 / len(ids) if ids[0] % 4 else None for ids in completion_ids]


def other_model(seed, **options):
    model = make_model(**options).eval()
    generator = torch.Generator().manual_seed(seed)
    for x in model.parameters():
        x.data += 0.03 * torch.randn(x.shape, generator=generator)
    return model


def _models(case, folder):
    """The trainer's keywords. GRPO and RLOO load their reference from the policy's folder."""
    if case.trainer == "Reward":
        model = make_model(auto="SequenceClassification", num_labels=1, **case.model)
        return {"model": model}
    model = make_model(**case.model)
    if case.trainer in ("DPO", "KTO"):
        reference = None if "LoRA" in case.extras else other_model(1, **case.model)
        return {"model": model, "ref_model": reference}
    model.generation_config.eos_token_id = [1, 2, 3, 4, 5, 6]  # Completions differ in length.
    if case.trainer == "Distillation":
        teachers = {"a": other_model(1), "b": other_model(2, family="mistral")}
        teacher = teachers if "teachers" in case.extras else teachers["a"]
        return {"model": model, "teacher_model": teacher}
    model.config.name_or_path = f"{folder}/reference"
    other_model(1, **case.model).save_pretrained(model.config.name_or_path)  # Rank 0 writes it.
    if dist.is_initialized():
        dist.barrier()
    if "reward model" not in case.extras:
        return {"model": model, "reward_funcs": [closeness, brevity]}
    judge = other_model(3, auto="SequenceClassification", num_labels=1)
    options = {"reward_processing_classes": [None, make_tokenizer()]}
    return {"model": model, "reward_funcs": [closeness, judge], **options}


def make_config(case, folder, **changes):
    rings = case.rings if dist.is_initialized() else 1
    settings = {
        "per_device_train_batch_size": 4 // rings,
        "per_device_eval_batch_size": 4 // rings,
        "num_train_epochs": 1,
        "optim": "sgd",  # Adam would hide a constant factor.
        "learning_rate": 0.05,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    if case.settings.get("sync_ref_model"):
        settings["ref_model_sync_steps"] = 1
    if "FSDP2" in case.extras and dist.is_initialized():
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
    if "ZeRO" in case.extras and dist.is_initialized():
        zero = zero_config(3 if "ZeRO-3" in case.extras else 2, zero_allow_untested_optimizer=True)
        settings |= {"deepspeed": zero, "use_cpu": False}
    return getattr(trl, f"{case.trainer}Config")(folder, **settings | case.settings | changes)


@mock.patch.dict(os.environ, CI="1")  # TRL then sends no telemetry.
def make_trainer(case, folder, on_ring=None, **options):
    kind = getattr(trl, f"{case.trainer}Trainer")
    if dist.is_initialized() if on_ring is None else on_ring:
        kind = type("T", (hf.RingTrainer, kind), {})
        options.setdefault("ring_size", dist.get_world_size() // case.rings if not on_ring else 1)
    if "LoRA" in case.extras:
        task = "SEQ_CLS" if case.trainer == "Reward" else "CAUSAL_LM"
        options["peft_config"] = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], task_type=task
        )
    data = records(case.trainer)
    given = _models(case, folder)  # They come first, or ZeRO-3 would draw other weights.
    given |= {"train_dataset": data, "eval_dataset": data.select(range(5))}
    if case.settings.get("dataloader_drop_last"):  # Two batches stay, which must weigh the same.
        given["eval_dataset"] = data
    if "a stream" in case.extras:
        given["train_dataset"] = data.to_iterable_dataset()
    given |= {"args": make_config(case, folder), "processing_class": make_tokenizer()}
    return kind(**given | options)


def _draw_by_prompt(trainer):
    """Several rings cannot draw what one process does, so replace the draws, but not the passes."""
    stock = trainer._generate_single_turn

    def generate(prompts, *args, **options):
        with torch.random.fork_rng(devices=[]):
            found = stock(prompts, *args, **options)
        seeds = [sum(ids) + row for row, ids in enumerate(prompts)]
        fixed = [[*tokens(1, 1 + seed % 5, seed)[0].tolist(), 1 + seed % 8] for seed in seeds]
        return (fixed, *found[1:]) if isinstance(found, tuple) else fixed

    trainer._generate_single_turn = generate


def logs_of(trainer):
    """Its history, and the columns that reward functions add to the table of completions."""
    columns = getattr(trainer, "_logs", {}).get("extra", {})
    table = {f"{row} {key}": x for key in columns for row, x in enumerate(columns[key])}
    return table | {
        f"{step} {key}": float(x)
        for step, log in enumerate(trainer.state.log_history)
        for key, x in log.items()
        if not key.endswith(_TIMES) and x is not None
    }


def _outcome(case, folder):
    forget_deepspeed()
    is_sharded = "FSDP2" in case.extras and dist.is_initialized()
    with fsdp_on_the_cpu() if is_sharded else contextlib.nullcontext():
        trainer = make_trainer(case, folder)
        if case.rings > 1 and "temperature" in case.settings:
            _draw_by_prompt(trainer)
        start = weights(trainer.model)
        if "evaluated first" in case.extras:
            trainer.evaluate()
        trainer.train()
        trainer.evaluate()
        assert is_sharded == any("FSDP" in type(x).__name__ for x in trainer.model.modules())
        updates = {name: x - start[name] for name, x in weights(trainer.model).items()}
    logs = logs_of(trainer)
    if "LoRA" in case.extras:  # The policy starts as the reference, so rounding decides who wins.
        logs.pop("0 rewards/accuracies", None)
    if "ZeRO-3" in case.extras:  # `Trainer` finds no weights to count in a partitioned model.
        logs = {key: x for key, x in logs.items() if not key.endswith("total_flos")}
    # Some weights have no gradient but for rounding, so all are compared as one.
    return logs, {"updates": torch.cat([x.flatten() for x in updates.values()])}


def _trains_and_logs_as_one_process(pool, case, folder):
    logs, updates = _outcome(case, folder)
    assert {"loss", "grad_norm", "num_tokens", "eval_loss"} <= {key.split()[1] for key in logs}
    for found in pool.run(case.rings * case.ring_size, as_under_torchrun, _outcome, case, folder):
        assert found[0] == pytest.approx(logs, rel=1e-4, abs=1e-5, nan_ok=True)
        assert_same(found[1], updates, 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_trains_and_logs_as_one_process(ranks, tmp_path, name):
    _trains_and_logs_as_one_process(ranks, CASES[name], tmp_path)


@pytest.mark.parametrize("name", WITH_DEEPSPEED)
def test_does_so_with_deepspeed(deepspeed_ranks, tmp_path, name):
    _trains_and_logs_as_one_process(deepspeed_ranks, WITH_DEEPSPEED[name], tmp_path)


def _tokens_in_a_step(name, settings, folder):
    """How many tokens the policy's passes with gradients get, and how many their rows have."""
    trainer, seen = make_trainer(Case(name, settings | {"max_steps": 1}), folder), []

    def count(_, args):
        if torch.is_grad_enabled():
            seen.append(args[0].numel())

    trainer.model.get_input_embeddings().register_forward_pre_hook(count)
    trainer.train()
    return sum(seen), trainer.state.log_history[0]["num_tokens"]


@pytest.mark.parametrize(
    ("name", "settings", "prompts", "copies"),
    [
        ("DPO", {}, 4, 2),
        ("Reward", {}, 4, 2),
        ("GRPO", {**GROUPS, "num_generations": 4, "gradient_accumulation_steps": 3}, 3, 4),
        ("RLOO", {**GROUPS, "num_generations": 4, "gradient_accumulation_steps": 3}, 3, 4),
    ],
)
def test_a_step_computes_each_prompt_once(ranks, tmp_path, name, settings, prompts, copies):
    order = "shuffle_dataset" if copies > 2 else "train_sampling_strategy"
    settings = settings | {order: False if copies > 2 else "sequential"}
    found = ranks.run(2, as_under_torchrun, _tokens_in_a_step, name, settings, tmp_path)
    # Each completion starts with its prompt's last token, but a classifier needs no such copy.
    shared = [len(x.split()) - (name != "Reward") for x in records(name)["prompt"][:prompts]]
    unread = prompts * copies * (name == "Reward")  # It takes each row's end for padding.
    assert sum(seen for seen, _ in found) == found[0][1] - (copies - 1) * sum(shared) - unread


def _samples(folder, case, prompts):
    """The completions that a reward function gets in one step."""
    seen = []

    def noisy(prompts, completion_ids, **_):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return torch.rand(len(prompts))

    data = datasets.Dataset.from_dict({"prompt": prompts})
    is_sharded = "FSDP2" in case.extras and dist.is_initialized()
    with fsdp_on_the_cpu() if is_sharded else contextlib.nullcontext():
        make_trainer(case, folder, reward_funcs=noisy, train_dataset=data).train()
    return seen


def test_two_rings_give_each_prompt_its_own_greedy_completion(ranks, tmp_path):
    """With FSDP2, a ring that has ended must go on gathering weights for the other."""
    settings = GROUPS | ACCUMULATED | {"top_k": 1, "max_steps": 1, "max_completion_length": 9}
    arguments = tmp_path, Case("GRPO", settings, 2, extras="FSDP2"), records("GRPO")["prompt"][:4]
    expected = _samples(*arguments)
    assert len({len(ids) for _, ids in expected}) > 1
    found = ranks.run(4, as_under_torchrun, _samples, *arguments)
    assert [len(part) for part in found] == [2] * 4  # Each is rewarded once, with its group.
    assert [row for part in found for row in part] == expected


def test_two_rings_draw_independently_from_the_models_distribution(ranks, tmp_path):
    count, prompt = 400, tokens(1, 9)
    settings = {"max_completion_length": 1, "temperature": 0.5, "max_steps": 1}
    settings |= {"num_generations": count, "per_device_train_batch_size": count // 2}
    arguments = tmp_path, Case("GRPO", settings, rings=2), [text(9, 0)]
    found = ranks.run(4, as_under_torchrun, _samples, *arguments)
    drawn = torch.tensor([ids[0] for part in found for _, ids in part])
    expected = (make_model()(prompt).logits[0, -1].detach() / 0.5).softmax(-1)
    deviations = (drawn.bincount(minlength=50) - count * expected) / (count * expected + 1).sqrt()
    assert deviations.abs().max() < 4
    first, second = drawn.chunk(2)
    assert (first == second).float().mean() < expected.square().sum() + 0.15


def _with_dropout(folder):
    """Ranks that draw different numbers of random values must still shuffle alike."""
    trainer = make_trainer(Case("GRPO", GROUPS | ACCUMULATED, model={"family": "gpt2"}), folder)
    hf.save_memory(trainer.model, offload=False)
    layer = trainer.model.transformer.h[0]
    trainer.args.gradient_checkpointing = trainer.args.activation_checkpointing = False
    checkpoint = checkpoint_function(layer)
    torch.rand(dist.get_rank() + 1)
    trainer.train()
    assert checkpoint_function(layer) is checkpoint  # TRL would have put back its own.
    return weights(trainer.model)


def test_ranks_stay_alike_with_dropout_and_keep_their_checkpointing(ranks, tmp_path):
    assert_same(*ranks.run(2, as_under_torchrun, _with_dropout, tmp_path), 0)


def _resumed(folder):
    settings = GROUPS | ACCUMULATED | {"save_strategy": "steps", "save_steps": 1}
    found = []
    for checkpoint in (None, f"{folder}/checkpoint-1"):
        trainer = make_trainer(Case("GRPO", settings, rings=2), folder)
        start = weights(trainer.model)
        trainer.train(checkpoint)
        found.append({name: x - start[name] for name, x in weights(trainer.model).items()})
    assert trainer.get_total_train_batch_size(trainer.args) == 8
    assert_same(*found)


def test_a_resumed_run_samples_what_the_first_did(ranks, tmp_path):
    ranks.run(2, as_under_torchrun, _resumed, tmp_path)


def _failing_reward(folder):
    def reward(prompts, **_):
        return [1 / (1 - dist.get_rank())] * len(prompts)

    with pytest.raises(Exception, match="division by zero"):
        make_trainer(Case("GRPO", GROUPS), folder, reward_funcs=reward).train()


def test_a_reward_functions_error_reaches_all_ranks(ranks, tmp_path):
    ranks.run(2, as_under_torchrun, _failing_reward, tmp_path)


def _in_bf16(name, folder, device):
    """A few steps' losses and gradients' norms, with heads of a size that the kernels take."""
    settings = {"bf16": True, "use_cpu": device == "cpu", "max_steps": 3, "learning_rate": 0.01}
    settings = (GROUPS | {"cast_lm_head_to_fp32": True} if name == "GRPO" else {}) | settings
    model = {"head_dim": 64, "initializer_range": 0.05}
    trainer = make_trainer(Case(name, settings, model=model), folder)
    if name == "GRPO":  # Rounding may change a draw.
        _draw_by_prompt(trainer)
    trainer.train()
    steps = trainer.state.log_history[:3]
    return {key: torch.tensor([log[key] for log in steps]) for key in ("loss", "grad_norm")}


def _two_ranks_follow_one(pool, *arguments):
    (expected,) = pool.run(1, as_under_torchrun, _in_bf16, *arguments)
    for found in pool.run(2, as_under_torchrun, _in_bf16, *arguments):
        assert_same(found, expected, 0.02)


@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_in_bf16_two_ranks_follow_one(ranks, tmp_path, name):
    _two_ranks_follow_one(ranks, name, tmp_path, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_in_bf16_two_nccl_ranks_follow_one(nccl_ranks, tmp_path, name):
    _two_ranks_follow_one(nccl_ranks, name, tmp_path, "cuda")


# What is refused.


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("GRPO", "use_vllm", True),
        ("Distillation", "use_vllm", True),
        ("RLOO", "use_transformers_continuous_batching", True),
        ("GRPO", "cache_implementation", "static"),
        ("RLOO", "generation_kwargs", {"num_return_sequences": 2}),
        ("DPO", "torch_compile", True),
    ],
)
def test_refuses_a_setting_by_name(tmp_path, name, option, value):
    settings = {option: value} | ({"num_generations": 2} if name == "GRPO" else {})
    with mock.patch.dict(os.environ), pytest.raises(ValueError, match=f"{name}Trainer .* {option}"):
        make_trainer(Case(name, settings), tmp_path, on_ring=True)


class _Environment:
    def reset(self, **_):
        pass


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("KTO", "compute_metrics", len),
        ("GRPO", "rollout_func", len),
        ("GRPO", "tools", [text]),
        ("Distillation", "environment_factory", _Environment),
    ],
)
def test_refuses_an_argument_by_name(tmp_path, name, option, value):
    case = Case(name, {"num_generations": 2} if name == "GRPO" else {})
    tokenizer = make_tokenizer()
    tokenizer.chat_template = trl.chat_template_utils.qwen3_chat_template  # It can call tools.
    tokenizer.backend_tokenizer.model.unk_token = "<pad>"
    options = {option: value, "processing_class": tokenizer}
    with pytest.raises(ValueError, match=f"does not support {option}"):
        make_trainer(case, tmp_path, on_ring=True, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_values": torch.ones(1)}, "text alone, but the batch has pixel_values"),
        ({"attention_mask": torch.tensor([[1, 0, 1]] * 2)}, "in the middle of a row"),
    ],
)
def test_refuses_a_batch_that_it_would_misread(tmp_path, change, message):
    trainer = make_trainer(Case("DPO"), tmp_path, on_ring=True)
    batch = {"input_ids": tokens(2, 3), "completion_mask": torch.tensor([[0, 0, 1]] * 2)}
    with pytest.raises(ValueError, match=message):
        trainer.compute_loss(trainer.model, batch | change)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_left_padding_gives_trls_scores_or_a_warning(tmp_path, recwarn, family):
    case = Case("DPO", model={"family": family})
    real = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    batch = {"input_ids": tokens(2, 5) * real, "attention_mask": real}
    batch["completion_mask"] = torch.tensor([[0, 0, 0, 1, 1]] * 2)
    trainers = [make_trainer(case, tmp_path, on_ring) for on_ring in (False, True)]
    stock, found = (float(x.compute_loss(x.model, batch).detach()) for x in trainers)
    has_warned = any("absolute positions" in str(x.message) for x in recwarn)
    assert has_warned == (found != pytest.approx(stock, rel=1e-5)) == (family == "gpt2")


def _generation_batches(folder):
    type("T", (hf.RingTrainer, trl.GRPOTrainer), {})

    def sizes(changed=(), made_first=False, **settings):
        case = Case("GRPO", {"num_generations": 2} | settings)
        args = make_config(case, folder)
        vars(args).update(changed)
        if made_first:  # Before the class was defined.
            del args.ring_attention_derived_batch
        given = copy.copy(args)
        found = make_trainer(case, folder, args=args).args
        assert args == given
        again = make_trainer(case, folder, args=found).args
        assert again == found
        return found.generation_batch_size, found.steps_per_generation

    assert sizes(**ACCUMULATED) == (8, 2)
    assert sizes(steps_per_generation=3) == (12, 3)
    assert sizes(generation_batch_size=24) == (24, 6)
    assert sizes(generation_batch_size=8) == (8, 2)  # It equals TRL's default for two ranks.
    assert sizes({"generation_batch_size": 12}) == (12, 3)
    assert sizes({"generation_batch_size": None}, True, steps_per_generation=3) == (12, 3)
    assert sizes({"steps_per_generation": None}, True, generation_batch_size=24) == (24, 6)
    with pytest.raises(ValueError, match="set the one that you did not choose to None"):
        sizes(made_first=True, generation_batch_size=24)
    with pytest.warns(UserWarning, match="generation_batch_size becomes 4 and not 8"):
        assert sizes(made_first=True, generation_batch_size=8) == (4, 1)
    with pytest.raises(ValueError, match=r"4 completions .* raise per_device_train_batch_size"):
        sizes(num_generations=8)
    with pytest.raises(ValueError, match=r"raise per_device_eval_batch_size"):
        sizes(num_generations_eval=8, eval_strategy="epoch")


def test_a_generation_batch_counts_rings(ranks, tmp_path):
    ranks.run(2, as_under_torchrun, _generation_batches, tmp_path)


@pytest.mark.parametrize(
    ("name", "owner", "private"),
    [
        ("DPO", "trainer.DPOTrainer", "_precompute_ref_logps"),
        ("KTO", "trainer.KTOTrainer", "compute_ref_log_probs"),
        ("DPO", "trainer.utils", "FusedCausalLMOutput"),
        ("RLOO", "trainer.rloo_trainer", "gather"),
        ("Distillation", "trainer.distillation_trainer", "shuffle_sequence_dict"),
        ("Distillation", "trainer.DistillationTrainer", "_get_last_hidden_state"),
    ],
)
def test_a_name_that_trl_has_dropped_raises(tmp_path, monkeypatch, name, owner, private):
    monkeypatch.delattr(f"trl.{owner}.{private}")
    with pytest.raises(ValueError, match=f"has no {private}, .* Install TRL"):
        make_trainer(Case(name), tmp_path, on_ring=True)


# Each option that TRL adds to `Trainer`'s has been read for what it does on a ring. Those of vLLM
# and of continuous batching have no effect, as their switches are refused.
REVIEWED = """
    model ref_model teacher_model args data_collator train_dataset eval_dataset processing_class
    compute_metrics callbacks optimizers optimizer_cls_and_kwargs preprocess_logits_for_metrics
    quantization_config peft_config reward_funcs reward_processing_classes tools rollout_func
    environment_factory model_init_kwargs trust_remote_code router_aux_loss_coef disable_dropout
    dataset_num_proc max_length truncation_mode padding_free pad_to_multiple_of pad_token eos_token
    chat_template_path precompute_ref_log_probs precompute_ref_batch_size loss_type loss_weights
    ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing beta use_weighting
    discopop_tau activation_offloading sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    desirable_weight undesirable_weight center_rewards_coefficient cast_lm_head_to_fp32
    num_generations num_generations_eval max_completion_length ds3_gather_for_generation
    shuffle_dataset generation_batch_size steps_per_generation temperature top_p top_k min_p
    generation_kwargs chat_template_kwargs repetition_penalty cache_implementation use_vllm
    num_iterations epsilon delta epsilon_high sapo_temperature_neg sapo_temperature_pos vespo_k_pos
    vespo_lambda_pos vespo_k_neg vespo_lambda_neg importance_sampling_level reward_weights
    multi_objective_aggregation scale_rewards mask_truncated_completions top_entropy_quantile
    entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta
    entropy_target max_tool_calling_iterations off_policy_mask_threshold use_bias_correction_kl
    log_completions log_multimodal num_completions_to_print log_unique_prompts
    log_completions_hub_repo use_transformers_continuous_batching use_transformers_paged
    transformers_continuous_batching_config normalize_advantages reward_clip_range
    teacher_model_name_or_path teacher_model_revision teacher_model_init_kwargs
"""


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation"])
def test_trl_has_no_option_that_was_not_reviewed(name):
    def options(kind):
        return set(inspect.signature(kind).parameters)

    found = options(getattr(trl, f"{name}Config")) - options(transformers.TrainingArguments)
    found |= options(getattr(trl, f"{name}Trainer"))
    assert not {x for x in found if not x.startswith("vllm_")} - set(REVIEWED.split())
