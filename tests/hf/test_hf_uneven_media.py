"""Rings and ranks with different media, or none, keep step under DDP, FSDP2 and ZeRO."""

import collections
import contextlib
import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import transformers

from gradients import gradients, mean_over_ranks, weights
from media_models import assert_same_step, first_document, media_model
from ring_attention import hf
from ring_attention.hf.features import loops
from ring_attention.hf.media.encoders import ENCODERS
from ring_attention.hf.verify.compare_media import padded
from ring_attention.hf.verify.samples import Sample, sample
from tiny_models import as_under_torchrun, fsdp_on_the_cpu, step


def _two_rings(wrapper, is_frozen, name="qwen3_vl"):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    reference = media_model(name)
    reference.model.visual.requires_grad_(not is_frozen)
    text, images, video = (first_document(reference, *x) for x in ([], ["image"], ["video"]))

    model = copy.deepcopy(reference)
    hf.enable(model)
    if wrapper == "fsdp":
        for part in (*model.model.visual.blocks, *model.model.language_model.layers, model):
            fully_shard(part, mesh=mesh._flatten())
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else model
    # DDP finds out only in the next step that a weight got no gradient.
    for batches in ((text, video), (images, text), (video, images)):
        reference.zero_grad()
        count = sum((batch["labels"] != -100).sum() for batch in batches)
        for batch in batches:
            reference(**batch, num_items_in_batch=count).loss.backward()
        model.zero_grad()
        own = batches[mesh["data"].get_local_rank()]
        wrapped(**hf.shard_batch(own, mesh["ring"])).loss.backward()
        assert_same_step(gradients(model), gradients(reference))


@pytest.mark.parametrize("is_frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_ring_without_media_keeps_step_with_one_that_has_them(ranks, wrapper, is_frozen):
    ranks.run(4, _two_rings, wrapper, is_frozen)


def test_rings_may_have_different_kinds_of_media_that_share_a_placeholder(ranks):
    ranks.run(4, _two_rings, "fsdp", False, "glm4v")


def _a_small_image_in_a_long_text(name):
    """The last rank has no placeholder, and in ERNIE no token for the experts of images."""
    model = media_model(name)
    drawn = sample(model, *ENCODERS[name])
    first, text, last = drawn.documents
    batch = padded(Sample(drawn.media, [{x: torch.cat([first[x], last[x]]) for x in first}]))
    length = batch["input_ids"].shape[1]
    for key, x in text.items() | {("labels", text["input_ids"])}:
        batch[key] = torch.cat([batch[key], x.repeat(1, length)[:, :length]], 1)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    expected = {key: x.clone() for key, x in step(model, batch).items()}
    hf.enable(model)
    model.gradient_checkpointing_enable()
    found = step(model, hf.shard_batch(batch, layout="contiguous"))
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, sorted(found))
    assert everyones == [sorted(expected)] * len(everyones)
    assert_same_step(mean_over_ranks(found), expected)


@pytest.mark.parametrize("name", ["ernie4_5_vl_moe", "gemma4", "ovis2"])
def test_a_rank_without_placeholders_uses_the_same_weights(ranks, name):
    ranks.run(2, _a_small_image_in_a_long_text, name)


def _rings_of_one(model, *kinds):
    """The first rank's shard has these kinds of media, and the other's has none."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "ring"))
    batch = first_document(model, *(() if dist.get_rank() else kinds))
    hf.enable(model)
    return batch, mesh["ring"]


def _beside_a_ring_with_media():
    model = media_model("llava")
    batch, ring = _rings_of_one(model, "image")
    embeddings = model.model.vision_tower.get_input_embeddings()
    model.model.vision_tower.norm = norm = torch.nn.BatchNorm2d(3)
    embeddings.register_forward_pre_hook(lambda _, args: norm(args[0]))
    model(**hf.shard_batch(batch, ring))
    assert (bool(norm.running_mean.any()), norm.momentum) == (dist.get_rank() == 0, 0.1)

    batch["input_ids"][0, 0] = model.config.image_token_id
    with pytest.raises(ValueError, match=r"\d+ image tokens, but its encoder gives"):
        model(**hf.shard_batch(batch, ring))

    model = media_model("phi4_multimodal")
    batch, ring = _rings_of_one(model, "audio")
    model(**hf.shard_batch(batch, ring))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="different kinds of media"):
        model(**hf.shard_batch(batch, ring))


def test_a_blank_leaves_no_trace_or_all_rings_refuse(ranks):
    ranks.run(2, _beside_a_ring_with_media)


def _embedded(model, batch):
    embeddings = model.get_input_embeddings()(batch["input_ids"]).detach()
    return batch | {"input_ids": None, "inputs_embeds": embeddings}


def _under_fsdp(model):
    model, mesh = copy.deepcopy(model), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.language_model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


def _embeddings_beside_media():
    model = media_model("qwen3_vl")
    batch, ring = _rings_of_one(model, "image")
    embedded = _embedded(model, batch)
    for wrapped in (model, _under_fsdp(model)):
        with pytest.raises(ValueError, match="pixel_values needs input_ids"):
            wrapped(**hf.shard_batch(embedded, ring))
    with pytest.raises(ValueError, match="inputs_embeds"):
        _under_fsdp(model)(**_embedded(model, hf.shard_batch(batch, ring)))

    of_text = embedded if dist.get_rank() else batch
    with pytest.raises(ValueError, match=r"Under FSDP2.*Give all rings input_ids alone"):
        _under_fsdp(model)(**hf.shard_batch(of_text, ring))
    torch.testing.assert_close(model(**hf.shard_batch(of_text, ring)).logits, model(**batch).logits)

    model = media_model("phi4_multimodal")
    batch, ring = _rings_of_one(model, "audio")
    both = _embedded(model, batch) | {"input_ids": batch["input_ids"]}
    with pytest.raises(ValueError, match="Pass no inputs_embeds"):
        model(**hf.shard_batch(both, ring))


def test_all_rings_refuse_embeddings_beside_one_rings_media(ranks):
    ranks.run(2, _embeddings_beside_media)


def _rings_that_would_use_different_weights():
    model = media_model("llava")
    batch = first_document(model, *(() if dist.get_rank() else ["image"]))
    with mock.patch.dict(ENCODERS):
        del ENCODERS["llava"]
        _, ring = _rings_of_one(model)
    with pytest.raises(ValueError, match=r"cannot take pixel_values .* never compared"):
        model(**hf.shard_batch(batch, ring))

    whole = init_device_mesh("cpu", (2,))
    model = media_model("nemotron_h_omni")
    batch = first_document(model, ("image", "video")[dist.get_rank()])
    hf.enable(model)
    with pytest.raises(ValueError, match="different kinds of media"):
        fully_shard(model, mesh=whole)(**hf.shard_batch(batch, ring))

    model = media_model("deepseek_ocr2")
    batch = first_document(model, "image")
    batch |= {"pixel_values_local": None} if dist.get_rank() else {}
    hf.enable(model)
    with pytest.raises(ValueError, match="only some rings' image inputs have pixel_values_local"):
        fully_shard(model, mesh=whole)(**hf.shard_batch(batch, ring))


def test_all_rings_refuse_media_for_which_no_blank_can_stand(ranks):
    ranks.run(2, _rings_that_would_use_different_weights)


def _sharded_as_by_accelerate(model, also=()):
    """Its layers and its embeddings are units, and so are the modules whose names end in `also`."""
    mesh, layers = init_device_mesh("cpu", (dist.get_world_size(),)), model._no_split_modules
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    for name, part in reversed(list(model.named_modules())):
        if type(part).__name__ in layers or name.endswith(also):
            fully_shard(part, mesh=mesh)
    fully_shard([embeddings, head] if embeddings.weight is head.weight else embeddings, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _rings_match_under_fsdp(reference, batches, also=(), options=({}, {})):
    """Two rings of one rank, each with one of `batches`, and one of `options` for the model."""
    ring = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "ring"))["ring"]
    model, rank = copy.deepcopy(reference), dist.get_rank()
    hf.enable(model)
    _sharded_as_by_accelerate(model, also)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    reference.zero_grad()
    count = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
    for batch, own in zip(batches, options, strict=True):
        reference(**batch, **own, num_items_in_batch=count).loss.backward()
    for _ in range(2):  # The first pass must leave FSDP2 fit for another.
        model.zero_grad()
        model(**hf.shard_batch(batches[rank], ring), **options[rank]).loss.backward()
        assert_same_step(gradients(model), gradients(reference))


def _units_in_a_loop(name, kind, also):
    model = media_model(name)
    if name == "vibevoice_asr":  # Its loop is over pieces of the longest clip.
        model.config.acoustic_tokenizer_encoder_config.vae_std = 0.0
        hop = model.config.acoustic_tokenizer_encoder_config.hop_length
        model.config.acoustic_tokenizer_chunk_size = hop
    drawn = sample(model, kind)
    more = {x: torch.cat([y, y]) for x, y in drawn.media.items()}
    if name == "minicpm_ocr":  # Its images are one strip.
        more["pixel_values"] = torch.cat([drawn.media["pixel_values"]] * 2, -1)
    if name == "vibevoice_asr":
        more = {x: torch.cat([y, 0 * y], -1) for x, y in more.items()}
    batches = padded(drawn), padded(Sample(more, drawn.documents * 2))
    _rings_match_under_fsdp(model, batches, also)


@pytest.mark.parametrize(
    ("name", "kind", "also"),
    [
        ("apertus1p5", "image", ()),
        ("vibevoice_asr", "audio", ()),
        ("paddleocr_vl", "image", ("projector", "pre_norm", "linear_1", ".act", "linear_2")),
        ("minicpm_ocr", "image", ("merger.mlp.0",)),  # Its loop returns a list.
        ("lfm3_vl", "image", ("spatial_conv",)),  # Its loop is in a layer that is recomputed.
    ],
)
def test_fsdp_takes_uneven_media_with_units_in_a_loop(ranks, name, kind, also):
    ranks.run(2, _units_in_a_loop, name, kind, also)


def _ranks_with_unequal_shares():
    """One rank of the ring encodes two images, and the other one."""
    reference = media_model("paddleocr_vl")
    batch, model = padded(sample(reference, "image")), copy.deepcopy(reference)
    hf.enable(model)
    _sharded_as_by_accelerate(model, ("linear_1", "linear_2"))
    reference(**batch).loss.backward()
    model(**hf.shard_batch(batch)).loss.backward()
    assert_same_step(gradients(model), gradients(reference))


def test_fsdp_takes_unequal_shares_with_units_in_a_loop(ranks):
    ranks.run(2, _ranks_with_unequal_shares)


def _train_apertus(folder, is_sharded):
    """Trainer's own wrapping makes units of its embeddings and of its tokenizer's blocks."""
    model = media_model("apertus1p5")
    batches = [first_document(model, *x) for x in (["image"], [], ["audio"], ["image"], [], [])]
    start = weights(model)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1 if is_sharded else 2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **({"fsdp": True, "fsdp_config": {"version": 2}} if is_sharded else {}),
    )
    kind = partial(hf.RingTrainer, ring_size=1) if is_sharded else transformers.Trainer
    with fsdp_on_the_cpu() if is_sharded else contextlib.nullcontext():
        kind(model, arguments, train_dataset=batches, data_collator=lambda rows: rows[0]).train()
    assert isinstance(model.get_input_embeddings(), FSDPModule) == is_sharded
    return {name: x - start[name] for name, x in weights(model).items()}


def test_trainers_fsdp_takes_uneven_media_with_units_in_a_loop(ranks, tmp_path):
    pytest.importorskip("accelerate")
    (expected,) = ranks.run(1, as_under_torchrun, _train_apertus, tmp_path, False)
    for found in ranks.run(2, as_under_torchrun, _train_apertus, tmp_path, True):
        assert_same_step(found, expected, 1e-3)


def _routes_of_granite_docling():
    model, fine = media_model("granite_docling"), {"fine_route": True}
    coarse, text = first_document(model, "image"), first_document(model)
    repeats = 1 + 3 * (coarse["input_ids"][0] == model.config.image_token_id)
    tokens = coarse.keys() & {"input_ids", "attention_mask", "labels"}
    longer = coarse | {name: coarse[name].repeat_interleave(repeats, 1) for name in tokens}
    _rings_match_under_fsdp(model, (longer, text), options=(fine, {}))
    with pytest.raises(ValueError, match=r"Under FSDP2.*differ in fine_route"):
        _rings_match_under_fsdp(model, (longer, coarse), options=(fine, {}))

    batch, ring = _rings_of_one(enabled := copy.deepcopy(model), "image")
    route = False if dist.get_rank() else "auto"
    for wrapped in (enabled, _sharded_as_by_accelerate(copy.deepcopy(enabled))):
        with pytest.raises(ValueError, match="fine_route='auto' would add tokens"):
            wrapped(**hf.shard_batch(batch, ring), fine_route=route)

    model.model.vision_model.connector.requires_grad_(False)
    _rings_match_under_fsdp(model, (longer, coarse), options=(fine, {}))
    with pytest.raises(ValueError, match=r"Under FSDP2.*differ in fine_route"):
        _rings_match_under_fsdp(model, (longer, coarse), ("connector.fine",), (fine, {}))


def test_a_blank_follows_the_route_of_images_and_rings_on_two_routes_refuse(ranks):
    ranks.run(2, _routes_of_granite_docling)


def _train_under_zero(folder, name, kinds, ring_size=None, stage=3):
    """A batch for each of `kinds`, of which two make a step. Without a ring, one stock process."""
    from trainer_runs import forget_deepspeed, zero_config

    forget_deepspeed()
    model = media_model(name)
    batches, start = [first_document(model, *x.split()) for x in kinds], weights(model)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ring_size or 2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        gradient_checkpointing=model.supports_gradient_checkpointing,
        remove_unused_columns=False,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        **({"deepspeed": zero_config(stage)} if ring_size else {"use_cpu": True}),
    )
    options = {"train_dataset": batches, "data_collator": lambda rows: rows[0]}
    options["optimizer_cls_and_kwargs"] = torch.optim.SGD, {"lr": 0.1}
    kind = partial(hf.RingTrainer, ring_size=ring_size) if ring_size else transformers.Trainer
    try:
        kind(model, arguments, **options).train()
        return {name: x - start[name] for name, x in weights(model).items()}
    finally:
        forget_deepspeed()


@pytest.mark.parametrize(
    ("name", "ring_size"),
    [("llava", 1), ("hunyuan_vl", 1), ("minicpm_ocr", 2)],  # The last two loop over their images.
)
def test_zero_3_takes_uneven_media(deepspeed_ranks, tmp_path, name, ring_size):
    run = _train_under_zero, tmp_path, name, ("image", "", "", "image", "", "")
    expected = _train_under_zero(*run[1:])
    for found in deepspeed_ranks.run(2, as_under_torchrun, *run, ring_size):
        assert_same_step(found, expected, 1e-3)


def _refused_under_zero(folder, stage):
    with pytest.raises(ValueError, match=r"Under ZeRO.* different kinds of media"):
        _train_under_zero(folder, "ovis2_5", ("image", ""), 1, stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_refuses_uneven_media_without_a_blank(deepspeed_ranks, tmp_path, stage):
    deepspeed_ranks.run(2, as_under_torchrun, _refused_under_zero, tmp_path, stage)


def _calls(model, drawn):
    """How often each module runs, of those that ZeRO-3 would see."""
    calls = collections.Counter()
    looped = [x for part in model.modules() for x in loops._called_in_a_loop(part)]
    with contextlib.ExitStack() as stack, torch.no_grad():
        for part in set(model.modules()) - set(torch.nn.ModuleList(looped).modules()):
            stack.enter_context(part.register_forward_pre_hook(lambda x, _: calls.update([x])))
        model(**padded(drawn))
    return calls


@pytest.mark.parametrize("name", ["apertus1p5", "hy_v4_vl", "lfm3_vl", "paddleocr_vl"])
def test_only_the_listed_modules_run_more_often_for_more_items(name):
    model = media_model(name)
    for kind in ENCODERS[name]:
        drawn = sample(model, kind)
        twice = Sample({x: torch.cat([y, y]) for x, y in drawn.media.items()}, drawn.documents * 2)
        assert _calls(model, drawn) == _calls(model, twice)
