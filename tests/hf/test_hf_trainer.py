"""`hf.RingTrainer` against transformers' own `Trainer` in one process."""

import functools
import itertools
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import transformers
from torch.distributed.fsdp import FSDPModule

import sweep_models
from gradients import assert_same
from ring_attention import Ring, hf
from ring_attention.hf import sharding
from ring_attention.hf.verify.tiny_models import tiny_model
from ring_attention.nn import next_token_labels
from ring_attention.torch_internals import group_timeout
from tiny_models import as_under_torchrun, fsdp_on_the_cpu, make_model, tokens
from trainer_runs import SAMPLES, collate, make_trainer, outcome


class _Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def _randomly_collate(samples):
    batch = collate(samples)
    return {**batch, "input_ids": batch["input_ids"] * (torch.rand(batch["labels"].shape) > 0.2)}


def _train_and_resume(folder, dataset, expected, resumed):
    def trainer():
        batch_size = 4 // (dist.get_world_size() // 2)
        return make_trainer(hf.RingTrainer, folder, batch_size, train_dataset=dataset, ring_size=2)

    assert_same(outcome(trainer()), expected)
    assert_same(outcome(trainer(), f"{folder}/checkpoint-3"), resumed)


@pytest.mark.parametrize(("world", "dataset"), [(2, SAMPLES), (4, SAMPLES), (4, _Stream())])
def test_matches_one_process(ranks, tmp_path, world, dataset):
    expected = [
        outcome(
            make_trainer(transformers.Trainer, tmp_path / "one", 4, train_dataset=dataset), resume
        )
        for resume in (None, f"{tmp_path}/one/checkpoint-3")
    ]
    ranks.run(world, as_under_torchrun, _train_and_resume, tmp_path / "ring", dataset, *expected)


def _evaluated_first(kind, folder):
    trainer = make_trainer(kind, folder, 4, settings={"max_steps": 3})
    trainer.evaluate(SAMPLES[:1])
    return outcome(trainer)


def test_gradients_are_averaged_after_an_evaluation_too(ranks, tmp_path):
    expected = _evaluated_first(transformers.Trainer, tmp_path)
    for found in ranks.run(2, as_under_torchrun, _evaluated_first, hf.RingTrainer, tmp_path):
        assert_same(found, expected)


def _with_momentum(kind, folder, tied, settings=()):
    """Under FSDP2, PyTorch cannot resume an optimizer that has no state."""
    optimizer = torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}
    model = make_model(tie_word_embeddings=tied)
    return make_trainer(
        kind, folder, 4, model=model, settings=settings, optimizer_cls_and_kwargs=optimizer
    )


def _with_fsdp(folder, tied, expected, resumed, device="cpu"):
    def trainer():
        settings = {"fsdp": True, "use_cpu": device == "cpu", "gradient_checkpointing": tied}
        settings["fsdp_config"] = {"activation_checkpointing": not tied}
        return _with_momentum(hf.RingTrainer, folder, tied, settings)

    with fsdp_on_the_cpu():
        first = trainer()
        assert_same(outcome(first), expected)
        assert isinstance(first.model.model.layers[0], FSDPModule)
        assert_same(outcome(trainer(), f"{folder}/checkpoint-3"), resumed)


def _in_one_process(folder, tied):
    trainer = functools.partial(_with_momentum, transformers.Trainer, folder, tied)
    return [outcome(trainer(), resume) for resume in (None, f"{folder}/checkpoint-3")]


@pytest.mark.parametrize("tied", [False, True])
def test_trainers_fsdp_matches_one_process(ranks, tmp_path, tied):
    expected = _in_one_process(tmp_path / "one", tied)
    ranks.run(2, as_under_torchrun, _with_fsdp, tmp_path / "ring", tied, *expected)


@pytest.mark.gpu
def test_trainers_fsdp_on_two_nccl_ranks(nccl_ranks, tmp_path):
    expected = _in_one_process(tmp_path / "one", True)
    nccl_ranks.run(2, as_under_torchrun, _with_fsdp, tmp_path / "ring", True, *expected, "cuda")


def _counts(kind, folder, batch_size, **options):
    samples = [{"input_ids": ids} for ids in tokens(3, 16)]
    counts = []
    for counted in ("all", "non_padding"):
        settings = {"include_num_input_tokens_seen": counted, "max_steps": 1}
        trainer = make_trainer(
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
    return outcome(make_trainer(kind, folder, 4, model=model, settings={"max_steps": 3}))


def test_a_router_loss_keeps_its_weight(ranks, tmp_path):
    expected = _with_router_loss(transformers.Trainer, tmp_path)
    for found in ranks.run(2, as_under_torchrun, _with_router_loss, hf.RingTrainer, tmp_path):
        assert_same(found, expected)


def _collate_rows(samples):
    batch = collate(samples)
    return batch | {"labels": batch["input_ids"][:, 0] % 3}


def _collate_tokens(samples):
    batch = collate(samples)
    return batch | {"labels": (batch["input_ids"] % 3).masked_fill(batch["labels"] % 4 == 0, -100)}


def _score_classes(prediction):
    logits, labels = map(torch.tensor, prediction)
    by_sample = (logits[..., 0] * (labels + 1) * (labels >= 0)).reshape(len(labels), -1).sum(1)
    return {"score": float(by_sample @ torch.arange(1, len(labels) + 1).to(by_sample))}


_NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
# ModernBERT divides by the labels of a whole step, and the others by those of each micro-batch.
CLASSIFIERS = {
    "sequences": ("llama", "SequenceClassification", {"num_labels": 3}, _collate_rows),
    "tokens": (
        "llama",
        "TokenClassification",
        {"num_labels": 3, "classifier_dropout": 0.0},
        _collate_tokens,
    ),
    "BERT's masked tokens": ("bert", "MaskedLM", _NO_DROPOUT, _collate_tokens),
    "ModernBERT's masked tokens": (
        "modernbert",
        "MaskedLM",
        {"cls_token_id": 1, "sep_token_id": 1},
        _collate_tokens,
    ),
}


def _classifier(kind, folder, name, batch_size, **options):
    family, auto, changes, collator = CLASSIFIERS[name]
    model = make_model(family, auto, **changes)
    options |= {"data_collator": collator, "compute_metrics": _score_classes}
    trainer = make_trainer(
        kind, folder, batch_size, model=model, settings={"max_steps": 3}, **options
    )
    # A key's bias has no gradient but rounding.
    found = {key: x for key, x in outcome(trainer).items() if "key.bias" not in key}
    trainer.data_collator = _unlabelled
    logits = torch.tensor(trainer.predict(SAMPLES).predictions)
    return found | {"unlabelled": logits[:, :3]}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_and_masked_language_models_match_one_process(ranks, tmp_path, name):
    expected = _classifier(transformers.Trainer, tmp_path, name, 4)
    run = functools.partial(_classifier, hf.RingTrainer, tmp_path, name, 2, ring_size=2)
    for found in ranks.run(4, as_under_torchrun, run):
        assert_same(found, expected)


def _heads_calls(folder, own_forward):
    """How often a training step and an evaluation of the loss make whole logits."""
    model = make_model(tie_word_embeddings=True)
    if own_forward:
        stock = model.forward
        model.forward = functools.wraps(stock)(lambda **inputs: stock(**inputs))
    settings = {"max_steps": 1, "gradient_accumulation_steps": 1}
    trainer = make_trainer(
        hf.RingTrainer, folder, 4, model=model, settings=settings, compute_metrics=None
    )
    with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as whole:
        trainer.train()
        loss = trainer.evaluate(SAMPLES[:4])["eval_loss"]
    return whole.call_count, loss


def test_only_a_forward_of_the_users_own_gets_whole_logits(ranks, tmp_path):
    spared, whole = (
        ranks.run(2, as_under_torchrun, _heads_calls, tmp_path, own)[0] for own in (False, True)
    )
    assert (spared[0], whole[0]) == (0, 2)
    assert spared[1] == pytest.approx(whole[1], rel=1e-6)


def _shapes_that_hooks_see(folder):
    seen = []
    for part, logits_in in (("", lambda outputs: outputs.logits), ("lm_head", lambda x: x)):
        settings = {"max_steps": 1, "gradient_accumulation_steps": 1}
        trainer = make_trainer(hf.RingTrainer, folder, 4, settings=settings)
        trainer.model.get_submodule(part).register_forward_hook(
            lambda _, args, out, logits_in=logits_in: seen.append(logits_in(out).shape)
        )
        trainer.train()
    return seen


def test_a_hook_gets_the_shards_whole_logits(ranks, tmp_path):
    for of_model, of_head in ranks.run(2, as_under_torchrun, _shapes_that_hooks_see, tmp_path):
        assert of_model == of_head
        assert of_model[0] == 4


def _with_own_loss_function(kind, folder):
    def smoothed(logits, labels, vocab_size, num_items_in_batch, shift_labels=None, **_):
        targets = next_token_labels(labels) if shift_labels is None else shift_labels
        total = F.cross_entropy(logits.mT, targets, reduction="sum", label_smoothing=0.3)
        return total / num_items_in_batch

    trainer = make_trainer(kind, folder, 4, settings={"max_steps": 3})
    trainer.model.loss_function = smoothed
    return outcome(trainer)


def test_a_loss_function_of_the_users_own_gets_whole_logits(ranks, tmp_path):
    expected = _with_own_loss_function(transformers.Trainer, tmp_path)
    for found in ranks.run(2, as_under_torchrun, _with_own_loss_function, hf.RingTrainer, tmp_path):
        assert_same(found, expected)


def _with_logits_that_are_written_to(kind, folder):
    """Chameleon overwrites the logits of its image tokens."""
    model = tiny_model(sweep_models.default_config("chameleon", "multimodal"))
    return outcome(make_trainer(kind, folder, 4, model=model, settings={"max_steps": 3}))


def test_a_model_whose_head_cannot_be_deferred_gets_whole_logits(ranks, tmp_path):
    run = _with_logits_that_are_written_to
    expected = run(transformers.Trainer, tmp_path)
    for found in ranks.run(2, as_under_torchrun, run, hf.RingTrainer, tmp_path):
        assert_same(found, expected)


def _with_another_mark_of_accelerates(folder):
    trainer = make_trainer(hf.RingTrainer, folder, 4, settings={"max_steps": 1})
    trainer.evaluate(SAMPLES[:4])
    with (
        mock.patch("ring_attention.hf.trainer.forget_preparation"),
        pytest.raises(RuntimeError, match="would not be averaged"),
    ):
        trainer.train()


def test_training_without_ddp_is_refused(ranks, tmp_path):
    ranks.run(2, as_under_torchrun, _with_another_mark_of_accelerates, tmp_path)


@pytest.mark.parametrize("name", ["_get_dataloader", "_save_rng_state"])
def test_a_trainer_without_a_private_method_is_refused_by_name(tmp_path, monkeypatch, name):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(ValueError, match=f"Trainer has no {name}"):
        make_trainer(hf.RingTrainer, tmp_path, 1)


def _reduced(kind, folder, batch_size, **options):
    def reduce(logits, labels):
        return logits[:, :-1].logsumexp(-1) * (labels[:, 1:] > 0), logits.argmax(-1) * (labels > 0)

    options |= {"preprocess_logits_for_metrics": reduce, "compute_metrics": None}
    with mock.patch.object(Ring, "unshard", autospec=True, side_effect=Ring.unshard) as unshard:
        found = make_trainer(kind, folder, batch_size, **options).predict(SAMPLES).predictions
    assert all(call.args[1].dim() == 2 for call in unshard.call_args_list)
    return {i: torch.tensor(x).double() for i, x in enumerate(found)}


def test_evaluation_gathers_only_what_the_users_function_leaves(ranks, tmp_path):
    expected = _reduced(transformers.Trainer, tmp_path, 4)
    reduced = functools.partial(_reduced, hf.RingTrainer, tmp_path, 2, ring_size=2)
    for found in ranks.run(4, as_under_torchrun, reduced):
        assert_same(found, expected)


def _noise(folder):
    """What NEFTune adds to the embeddings, and what dropout then leaves of them."""
    model, seen = make_model("gpt2", embd_pdrop=0.5), {}
    settings = {"neftune_noise_alpha": 5, "max_steps": 1, "learning_rate": 0}
    samples = [{"input_ids": torch.full((64,), 7)}]
    trainer = make_trainer(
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
    return {name: x for name, x in collate(samples).items() if name != "labels"}


def _predict(kind, folder, batch_size, **options):
    trainer = make_trainer(kind, folder, batch_size, data_collator=_unlabelled, **options)
    logits = torch.tensor(trainer.predict(SAMPLES).predictions)
    return {i: logits[i, : len(sample["input_ids"])] for i, sample in enumerate(SAMPLES)}


def test_predicts_each_sample_once_without_labels(ranks, tmp_path):
    predict = functools.partial(_predict, hf.RingTrainer, tmp_path, 2, ring_size=2)
    for found in ranks.run(4, as_under_torchrun, predict):
        assert_same(found, _predict(transformers.Trainer, tmp_path, 4))


def _random_batches(folder):
    trainer = make_trainer(hf.RingTrainer, folder, 2, data_collator=_randomly_collate, ring_size=2)
    torch.manual_seed(dist.get_rank())
    shards, _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 2, "cpu")
    return [shard["ring"].unshard(shard["input_ids"]).tolist() for shard in shards]


def test_batches_are_equal_within_a_ring_and_differ_between_rings(ranks, tmp_path):
    found = ranks.run(4, as_under_torchrun, _random_batches, tmp_path)
    assert found[0] == found[1] != found[2] == found[3]


class _SplitStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES[dist.get_rank() :: dist.get_world_size()])


class _Augmented(list):
    """Each rank draws its own noise, which is no fault."""

    def __getitem__(self, index):
        ids = super().__getitem__(index)["input_ids"]
        return {"input_ids": ids[torch.randperm(len(ids))]}


def _datasets_that_are_split(folder):
    def first_batches(dataset, ring_size):
        trainer = make_trainer(
            hf.RingTrainer, folder, 2, train_dataset=dataset, ring_size=ring_size
        )
        torch.manual_seed(dist.get_rank())
        return trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")

    for ring_size in (1, 2):
        for dataset in (_SplitStream(), SAMPLES[dist.get_rank() : 12 : 2]):
            with pytest.raises(ValueError, match="Give every rank the whole dataset"):
                first_batches(dataset, ring_size)
        for dataset in (_Stream(), SAMPLES, _Augmented(SAMPLES)):
            first_batches(dataset, ring_size)


def test_a_dataset_that_is_already_split_by_rank_is_refused(ranks, tmp_path):
    ranks.run(2, as_under_torchrun, _datasets_that_are_split, tmp_path)


def _options_and_timeouts(folder):
    options = {"layout": "striped", "head_split": 2}
    trainer = make_trainer(hf.RingTrainer, folder, 2, ring_size=2, ring_options=options)
    with mock.patch.object(sharding, "Ring", wraps=sharding.Ring) as made:
        (shard,), _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")
        trainer.evaluate(SAMPLES[:4])
    calls = [call for call in made.call_args_list if call.args[0]]  # The others hold no tokens.
    assert len(calls) == 2
    assert all(options.items() <= call.kwargs.items() for call in calls)
    ring = shard["ring"]
    assert ring.positions.tolist() == list(range(ring.rank, ring.seq_len, 2))
    rings = trainer.accelerator.rings
    return [group_timeout(group) for group in (rings.group, rings.data_group)]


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
        ({"model": make_model(auto="QuestionAnswering")}, "cannot run on a ring"),
    ],
)
def test_refuses_what_it_cannot_honour(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(hf.RingTrainer, tmp_path, 1, **options)
