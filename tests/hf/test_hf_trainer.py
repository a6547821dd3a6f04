"""`hf.RingTrainer` against transformers' own `Trainer` in one process."""

import functools
import itertools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import transformers

from gradients import assert_same
from ring_attention import hf
from ring_attention.hf import batches
from ring_attention.torch_internals import group_timeout
from tiny_models import as_under_torchrun, make_model, tokens

# With batches of four, the last has one sample, which leaves a second ring none.
SAMPLES = [{"input_ids": tokens(1, 5 + 7 * i % 11, seed=i)[0], "unused": i} for i in range(13)]


class _Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def _collate(samples):
    assert all(sample.keys() == {"input_ids"} for sample in samples)
    ids = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def _randomly_collate(samples):
    batch = _collate(samples)
    return {**batch, "input_ids": batch["input_ids"] * (torch.rand(batch["labels"].shape) > 0.2)}


def _score(prediction):
    """A number that depends on each sample's logits, and on their order."""
    logits, labels = map(torch.tensor, prediction)
    by_sample = (logits.logsumexp(-1) * (labels > 0)).sum(1)
    return {"score": float(sum(i * x for i, x in enumerate(by_sample, 1)))}


def _make(kind, folder, batch_size, *, settings=(), model=None, **options):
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
    options = {"train_dataset": SAMPLES, "data_collator": _collate, **options}
    arguments = transformers.TrainingArguments(folder, **arguments)
    model = (model or make_model()).double()  # In fp32, a small update is mostly rounding.
    return kind(model, arguments, eval_dataset=SAMPLES, compute_metrics=_score, **options)


def _outcome(trainer, resume=None):
    start = {name: p.detach().clone() for name, p in trainer.model.named_parameters()}
    mean_loss = trainer.train(resume_from_checkpoint=resume).training_loss
    logged, metrics = trainer.state.log_history[0], trainer.evaluate()
    figures = {name: metrics[name] for name in ("eval_loss", "eval_score")}
    figures |= {name: logged[name] for name in ("loss", "grad_norm")}
    figures["mean_loss"] = mean_loss
    updates = {name: p.detach() - start[name] for name, p in trainer.model.named_parameters()}
    return {name: torch.tensor(x) for name, x in figures.items()} | updates


def _train_and_resume(folder, dataset, expected, resumed):
    def trainer():
        batch_size = 4 // (dist.get_world_size() // 2)
        return _make(hf.RingTrainer, folder, batch_size, train_dataset=dataset, ring_size=2)

    assert_same(_outcome(trainer()), expected)
    assert_same(_outcome(trainer(), f"{folder}/checkpoint-3"), resumed)


@pytest.mark.parametrize(("world", "dataset"), [(2, SAMPLES), (4, SAMPLES), (4, _Stream())])
def test_matches_one_process(ranks, tmp_path, world, dataset):
    expected = [
        _outcome(_make(transformers.Trainer, tmp_path / "one", 4, train_dataset=dataset), resume)
        for resume in (None, f"{tmp_path}/one/checkpoint-3")
    ]
    ranks.run(world, as_under_torchrun, _train_and_resume, tmp_path / "ring", dataset, *expected)


def _counts(kind, folder, batch_size, **options):
    samples = [{"input_ids": ids} for ids in tokens(3, 16)]
    counts = []
    for counted in ("all", "non_padding"):
        settings = {"include_num_input_tokens_seen": counted, "max_steps": 1}
        trainer = _make(
            kind, folder, batch_size, settings=settings, train_dataset=samples, **options
        )
        trainer.train()
        counts += [trainer.state.num_input_tokens_seen, trainer.state.total_flos]
    return counts


def test_counts_tokens_as_one_process_does(ranks, tmp_path):
    expected = _counts(transformers.Trainer, tmp_path, 2)
    assert expected[::2] == [48, 48]
    counts = functools.partial(_counts, hf.RingTrainer, tmp_path, 1, ring_size=2)
    assert ranks.run(4, as_under_torchrun, counts) == [expected] * 4


def _with_router_loss(kind, folder):
    router = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = make_model("gpt_oss", experts_implementation="eager", **router)
    model.config.keys_to_ignore_at_inference = ["aux_loss", "router_logits"]
    return _outcome(_make(kind, folder, 4, model=model, settings={"max_steps": 3}))


def test_a_router_loss_keeps_its_weight(ranks, tmp_path):
    expected = _with_router_loss(transformers.Trainer, tmp_path)
    for found in ranks.run(2, as_under_torchrun, _with_router_loss, hf.RingTrainer, tmp_path):
        assert_same(found, expected)


def _noise(folder):
    """What NEFTune adds to the embeddings, and what dropout then leaves of them."""
    model, seen = make_model("gpt2", embd_pdrop=0.5), {}
    settings = {"neftune_noise_alpha": 5, "max_steps": 1, "learning_rate": 0}
    samples = [{"input_ids": torch.full((64,), 7)}]
    trainer = _make(
        hf.RingTrainer, folder, 1, model=model, settings=settings, train_dataset=samples
    )
    backbone = model.transformer

    def note(_, inputs, out):
        places = backbone.wpe.weight[positions[0]]
        seen.update(noise=(inputs[0] - places - backbone.wte.weight[7]).detach(), kept=out != 0)

    positions = []
    backbone.wpe.register_forward_pre_hook(lambda _, inputs: positions.append(inputs[0]))
    backbone.drop.register_forward_hook(note)
    trainer.train()
    return seen


def test_each_shard_draws_its_own_noise_at_the_sequences_scale(ranks, tmp_path):
    found = ranks.run(4, as_under_torchrun, _noise, tmp_path)
    for own, other in itertools.combinations(found, 2):
        assert own["noise"].abs().max() == pytest.approx(5 / (64 * 32) ** 0.5, rel=0.03)
        assert not torch.allclose(own["noise"], other["noise"])
        assert 0.4 < (own["kept"] == other["kept"]).float().mean() < 0.6


def _unlabelled(samples):
    return {name: x for name, x in _collate(samples).items() if name != "labels"}


def _predict(kind, folder, batch_size, **options):
    trainer = _make(kind, folder, batch_size, data_collator=_unlabelled, **options)
    logits = torch.tensor(trainer.predict(SAMPLES).predictions)
    return {i: logits[i, : len(sample["input_ids"])] for i, sample in enumerate(SAMPLES)}


def test_predicts_each_sample_once_without_labels(ranks, tmp_path):
    predict = functools.partial(_predict, hf.RingTrainer, tmp_path, 2, ring_size=2)
    for found in ranks.run(4, as_under_torchrun, predict):
        assert_same(found, _predict(transformers.Trainer, tmp_path, 4))


def _random_batches(folder):
    trainer = _make(hf.RingTrainer, folder, 2, data_collator=_randomly_collate, ring_size=2)
    torch.manual_seed(dist.get_rank())
    shards, _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 2, "cpu")
    return [shard["ring"].unshard(shard["input_ids"]).tolist() for shard in shards]


def test_batches_are_equal_within_a_ring_and_differ_between_rings(ranks, tmp_path):
    found = ranks.run(4, as_under_torchrun, _random_batches, tmp_path)
    assert found[0] == found[1] != found[2] == found[3]


def _options_and_timeouts(folder):
    options = {"layout": "striped", "head_split": 2}
    trainer = _make(hf.RingTrainer, folder, 2, ring_size=2, ring_options=options)
    with mock.patch.object(batches, "Ring", wraps=batches.Ring) as made:
        (shard,), _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")
        trainer.evaluate(SAMPLES[:4])
    assert made.call_count == 2
    assert all(options.items() <= call.kwargs.items() for call in made.call_args_list)
    ring = shard["ring"]
    assert ring.positions.tolist() == list(range(ring.rank, ring.seq_len, 2))
    return [group_timeout(group) for group in (trainer._ring_group, trainer._data_group)]


def test_rings_get_the_options_and_groups_keep_the_worlds_timeout(ranks, tmp_path):
    found = ranks.run(4, as_under_torchrun, _options_and_timeouts, tmp_path)
    assert found == [[timedelta(seconds=120)] * 2] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ring_options": {"headsplit": 2}}, r"has \['headsplit'\]. Use only .*'head_split'"),
        ({"ring_options": {"cu_seqlens": [0, 4]}}, "has .'cu_seqlens'"),
        ({"ring_size": 2}, "ring_size is 2"),
        ({"settings": {"label_smoothing_factor": 0.1}}, "label_smoothing_factor"),
        ({"compute_loss_func": print}, "compute_loss_func"),
        ({"model": make_model(auto="SequenceClassification")}, "causal language models"),
    ],
)
def test_refuses_what_it_cannot_honour(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        _make(hf.RingTrainer, tmp_path, 1, **options)
