"""TRL's `SFTTrainer` on rings, against itself in one process."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("trl")

import datasets
import trl

from gradients import assert_same, weights
from ring_attention import hf
from tiny_models import as_under_torchrun, make_model, make_tokenizer, tokens

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# For each case, the number of rings, the model, and TRL's settings.
CASES = {
    "padded": (2, {}, {"gradient_accumulation_steps": 2}),
    "packed, with LoRA": (1, {}, {"packing": True, "max_length": 24}),
    "a router loss": (
        1,
        {"family": "qwen3_moe", "experts_implementation": "eager", **_EXPERTS},
        {"router_aux_loss_coef": 0.5, "gradient_accumulation_steps": 2},
    ),
}
LOGGED = "loss", "entropy", "mean_token_accuracy", "aux_loss"


class RingSFTTrainer(hf.RingTrainer, trl.SFTTrainer):
    pass


def _records():
    """With batches of four, the last has three, and so is short for the second ring."""
    texts = [" ".join(map(str, tokens(1, 6 + 5 * i % 7, seed=i)[0].tolist())) for i in range(11)]
    return datasets.Dataset.from_list([{"prompt": "5 6 7 ", "completion": x} for x in texts])


@mock.patch.dict(os.environ, CI="1")  # TRL then sends no telemetry.
def _outcome(name, folder):
    rings, model, settings = CASES[name]
    kind, options = RingSFTTrainer, {"ring_size": 2}
    if not dist.is_initialized():
        kind, options, rings = trl.SFTTrainer, {}, 1
    if "LoRA" in name:
        import peft

        options["peft_config"] = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = trl.SFTConfig(
        folder,
        per_device_train_batch_size=4 // rings,
        per_device_eval_batch_size=4 // rings,
        num_train_epochs=1,
        optim="sgd",  # Adam would hide a constant factor.
        learning_rate=0.1,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    data = {"train_dataset": _records(), "eval_dataset": _records()}
    model = make_model(**model)
    trainer = kind(model, arguments, processing_class=make_tokenizer(), **data, **options)
    start = weights(trainer.model)
    trainer.evaluate()
    before = trainer.state.log_history[-1]
    trainer.train()
    found = {
        f"{step} {key}": torch.tensor(float(x))
        for step, log in enumerate([before, *trainer.state.log_history])
        for key, x in log.items()
        if key.removeprefix("eval_") in (*LOGGED, "num_tokens", "grad_norm")
    }
    return found | {name: x - start[name] for name, x in weights(trainer.model).items()}


@pytest.mark.parametrize("name", CASES)
def test_trains_and_logs_as_one_process(ranks, tmp_path, name):
    expected = _outcome(name, tmp_path)
    assert {"0 eval_entropy", "1 mean_token_accuracy", "1 num_tokens"} <= expected.keys()
    for found in ranks.run(2 * CASES[name][0], as_under_torchrun, _outcome, name, tmp_path):
        assert_same(found, expected, 1e-4)


def test_trls_other_trainers_are_refused_by_name():
    other = type("GRPOTrainer", (trl.GRPOTrainer,), {"__module__": "trl.experimental.other"})
    with pytest.raises(TypeError, match=r"experimental.other.GRPOTrainer .* trl.DPOTrainer"):
        type("T", (hf.RingTrainer, other), {})(make_model())


def test_a_class_that_puts_trls_trainer_first_is_refused():
    wrong = type("T", (trl.SFTTrainer, hf.RingTrainer), {})
    with pytest.raises(TypeError, match=r"Put RingTrainer first"):
        hf.RingTrainer.__init__(wrong.__new__(wrong))  # TRL's own `__init__` ends by calling it.
