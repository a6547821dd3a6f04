"""A short run of a `Trainer` on a tiny model, and what to compare of it."""

import accelerate
import torch
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from gradients import weights
from tiny_models import make_model, tokens

# With batches of four, the last has one sample, which leaves a second ring none.
SAMPLES = [{"input_ids": tokens(1, 5 + 7 * i % 11, seed=i)[0], "unused": i} for i in range(13)]


def collate(samples):
    assert all(sample.keys() == {"input_ids"} for sample in samples)
    ids = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def _score(prediction):
    """A number that depends on each sample's logits, and on their order."""
    logits, labels = map(torch.tensor, prediction)
    by_sample = (logits.logsumexp(-1) * (labels > 0)).sum(1)
    return {"score": float(sum(i * x for i, x in enumerate(by_sample, 1)))}


def make_trainer(
    kind, folder, batch_size, *, settings=(), model=None, dtype=torch.float64, **options
):
    arguments = {
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "optim": "sgd",  # Adam would hide a constant factor.
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "logging_steps": 3,
        "save_steps": 3,
        "use_cpu": True,
        "disable_tqdm": True,
        **dict(settings),
    }
    data = {"train_dataset": SAMPLES, "eval_dataset": SAMPLES, "data_collator": collate}
    options = {**data, "compute_metrics": _score, **options}
    arguments = transformers.TrainingArguments(folder, **arguments)
    model = (model or make_model()).to(dtype)  # In fp32, a small update is mostly rounding.
    return kind(model, arguments, **options)


def outcome(trainer, resume=None):
    start = weights(trainer.model)
    mean_loss = trainer.train(resume_from_checkpoint=resume).training_loss
    logged, metrics = trainer.state.log_history[0], trainer.evaluate()
    figures = {name: metrics[name] for name in ("eval_loss", "eval_score")}
    figures |= {name: logged[name] for name in ("loss", "grad_norm")}
    figures["mean_loss"] = mean_loss
    updates = {name: x - start[name] for name, x in weights(trainer.model).items()}
    return {name: torch.tensor(x) for name, x in figures.items()} | updates


def zero_config(stage, **more):
    """Without the threshold, ZeRO-3 would keep weights as small as these whole."""
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero |= {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    automatic = "train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    return {"zero_optimization": zero, **dict.fromkeys(automatic.split(), "auto"), **more}


def forget_deepspeed():
    """As in a new process. transformers would partition the next model as it is made."""
    unset_hf_deepspeed_config()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
