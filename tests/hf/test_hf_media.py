"""Video and sound, and the types and the ways of training that take them, against one process."""

import collections
import contextlib
import copy
import pickle
import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import transformers

import sweep_models
from gradients import gradients, mean_over_ranks, weights
from ring_attention import hf
from ring_attention.hf.features import loops, media
from ring_attention.hf.media import cuts
from ring_attention.hf.media.encoders import ENCODERS, Encoder
from ring_attention.hf.media.entries import media_in
from ring_attention.hf.verify import compare_media as comparison
from ring_attention.hf.verify.compare_media import compare_kinds, padded
from ring_attention.hf.verify.samples import Sample, sample
from ring_attention.hf.verify.tiny_encoders import TEXT, tiny_multimodal_model
from tiny_models import as_under_torchrun, fsdp_on_the_cpu, step

WITH = {
    "qwen3_vl": ("image", "video"),
    "qwen3_5": ("video",),
    "gemma4": ("image", "video", "audio"),
    "llava_onevision": ("image", "video"),
    "voxtral": ("audio",),
    "qwen3_omni_moe_thinker": ("image", "video", "audio"),
}


def _config(name):
    return sweep_models.default_config(name, "media")


def _model(name):
    return tiny_multimodal_model(_config(name)).train()


def _assert_same(found, expected, limit=1e-4):
    """A gradient that is zero but for rounding, as a key's bias has, is held to the others'."""
    assert found.keys() == expected.keys()
    least = 1e-3 * max(x.norm() for name, x in expected.items() if name != "loss")
    assert least > 0
    errors = {
        name: (found[name] - x).norm() / x.norm().clamp(least) for name, x in expected.items()
    }
    assert not {name: error for name, error in errors.items() if not error <= limit}


def _compare(name, *kinds, device="cpu"):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return compare_kinds(_config(name), *kinds, device=device)


@pytest.mark.parametrize("name", WITH)
@pytest.mark.parametrize("size", [2, 3])
def test_logits_and_gradients_match_padded_and_packed(ranks, name, size):
    is_cut = all(encoder.cut for encoder in ENCODERS[name].values())
    for verdict in ranks.run(size, _compare, name, *WITH[name]):
        assert (verdict.outcome, verdict.encodes_once) == ("matches", is_cut), verdict
        assert verdict.error > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH)
def test_two_nccl_ranks_match_with_media_on_the_host(nccl_ranks, name):
    for verdict in nccl_ranks.run(2, _compare, name, *WITH[name], device="cuda"):
        assert verdict.outcome == "matches", verdict


@pytest.mark.parametrize(("name", "kind"), [("emu3", "image"), ("phi4_multimodal", "audio")])
def test_a_model_whose_media_are_not_cut_matches_too(ranks, name, kind):
    for verdict in ranks.run(3, _compare, name, kind):
        assert (verdict.outcome, verdict.encodes_once) == ("matches", False), verdict


# The comparison itself must be able to fail.


def _rotated(entries, config):
    pixels = entries["pixel_values_videos"]
    return cuts.grid_frames(entries | {"pixel_values_videos": pixels.roll(16, 0)}, config)


def _with_frames_out_of_order():
    with mock.patch.dict(ENCODERS["qwen2_vl"], video=Encoder(_rotated)):
        return _compare("qwen2_vl", "video")


def _with_a_blind_model():
    def blind(config):
        model = tiny_multimodal_model(config)
        model.model.visual.patch_embed.proj.weight.detach().zero_()
        return model

    with mock.patch.object(comparison, "tiny_multimodal_model", blind):
        return _compare("qwen2_vl", "video")


def test_the_comparison_finds_frames_out_of_order_and_media_that_are_ignored(ranks):
    assert {verdict.outcome for verdict in ranks.run(3, _with_frames_out_of_order)} == {"wrong"}
    for verdict in ranks.run(3, _with_a_blind_model):
        assert (verdict.outcome, "Other media move" in verdict.detail) == ("unbuilt", True)


def test_the_page_lists_the_media_that_are_taken():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text().split("<!-- media -->")[1]
    listed = {
        (name, kind)
        for *cells, names in re.findall(
            r"^\| (\w*) \| (\w*) \| (\w*) \| \d+ \| (.*) \|$", page, re.M
        )
        for kind, cell in zip(("image", "video", "audio"), cells, strict=True)
        for name in names.split(", ")
        if cell in ("Once", "Whole")
    }
    assert listed == {(name, kind) for name, kinds in ENCODERS.items() for kind in kinds}


# Who encodes what.


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 9))
def test_a_deal_covers_the_units_in_order_and_evenly(costs, size):
    runs = cuts.deal(costs, size)
    assert len(runs) == size
    assert [unit for run in runs for unit in run] == list(range(len(costs)))
    assert max(sum(costs[unit] for unit in run) for run in runs) <= sum(costs) / size + max(costs)


def _patches_that_reach_the_encoder():
    model = _model("qwen3_vl")
    batch, seen = padded(sample(model, "video")), []
    hf.enable(model)
    model.model.visual.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    shard = hf.shard_batch(batch)
    # DDP, FSDP2 and Trainer move every tensor among a model's keywords to the device.
    assert max(x.numel() for x in shard.values() if torch.is_tensor(x)) < 100
    model(**shard)
    return seen[0], batch["pixel_values_videos"]


def test_a_rank_takes_only_its_own_frames_by_their_cost(ranks):
    parts, (whole, *_) = zip(*ranks.run(3, _patches_that_reach_the_encoder), strict=True)
    assert torch.equal(torch.cat(parts), whole)
    # Six frames of 16 patches and four of 8. By count, the first rank would have four large ones.
    assert [len(part) for part in parts] == [48, 32, 48]


def test_a_batch_norm_in_training_keeps_items_together():
    model = _model("llava")
    entries = sample(model, "image").media
    assert media.units_of(model, "image", entries) is not None
    model.model.vision_tower.norm = torch.nn.BatchNorm2d(3)
    assert media.units_of(model, "image", entries) is None
    assert media.units_of(model.eval(), "image", entries) is not None


def _matches(model, batch):
    expected = {name: x.clone() for name, x in step(model, batch).items()}
    model = copy.deepcopy(model)
    hf.enable(model)
    _assert_same(mean_over_ranks(step(model, hf.shard_batch(batch))), expected)


def _sound_within_a_video():
    """The Omni models' processor takes a video's sound in turns with its frames."""
    model = _model("qwen3_omni_moe_thinker")
    config, drawn = model.config, sample(model, "video", "audio").media
    video, sound = [config.video_token_id], [config.audio_token_id]
    opening = [TEXT.start, config.vision_start_token_id, config.audio_start_token_id]
    ids = torch.tensor([opening + (video * 4 + sound * 5) * 6 + sound * 4 + list(TEXT[:5])])
    batch = {name: x[:96] if name == "pixel_values_videos" else x[:1] for name, x in drawn.items()}
    batch |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    _matches(model, batch | {"use_audio_in_video": True})

    # Alone, a clip that fills no chunk would be padded otherwise than beside the others.
    drawn = sample(model, "audio")
    drawn.media["feature_attention_mask"][2, 30:] = 0
    ids = drawn.documents[2]["input_ids"]
    drawn.documents[2]["input_ids"] = torch.cat([ids[:8], ids[-5:]])
    _matches(model, padded(drawn))


def test_sound_within_a_video_and_a_short_clip(ranks):
    ranks.run(3, _sound_within_a_video)


# Rings of which some have no media.


def _first_document(model, *kinds):
    """A batch with all the media of `kinds` in one row."""
    drawn = sample(model, *kinds)
    first, _, last = drawn.documents
    return padded(Sample(drawn.media, [{x: torch.cat([first[x], last[x]]) for x in first}]))


def _two_rings(wrapper, is_frozen, name="qwen3_vl"):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "ring"))
    reference = _model(name)
    reference.model.visual.requires_grad_(not is_frozen)
    text, images, video = (_first_document(reference, *x) for x in ([], ["image"], ["video"]))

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
        _assert_same(gradients(model), gradients(reference))


@pytest.mark.parametrize("is_frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_ring_without_media_keeps_step_with_one_that_has_them(ranks, wrapper, is_frozen):
    ranks.run(4, _two_rings, wrapper, is_frozen)


def test_rings_may_have_different_kinds_of_media_that_share_a_placeholder(ranks):
    ranks.run(4, _two_rings, "fsdp", False, "glm4v")


def _a_small_image_in_a_long_text(name):
    """The last rank has no placeholder, and in ERNIE no token for the experts of images."""
    model = _model(name)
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
    _assert_same(mean_over_ranks(found), expected)


@pytest.mark.parametrize("name", ["ernie4_5_vl_moe", "gemma4", "ovis2"])
def test_a_rank_without_placeholders_uses_the_same_weights(ranks, name):
    ranks.run(2, _a_small_image_in_a_long_text, name)


def _rings_of_one(model, *kinds):
    """The first rank's shard has these kinds of media, and the other's has none."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "ring"))
    batch = _first_document(model, *(() if dist.get_rank() else kinds))
    hf.enable(model)
    return batch, mesh["ring"]


def _beside_a_ring_with_media():
    model = _model("llava")
    batch, ring = _rings_of_one(model, "image")
    embeddings = model.model.vision_tower.get_input_embeddings()
    model.model.vision_tower.norm = norm = torch.nn.BatchNorm2d(3)
    embeddings.register_forward_pre_hook(lambda _, args: norm(args[0]))
    model(**hf.shard_batch(batch, ring))
    assert (bool(norm.running_mean.any()), norm.momentum) == (dist.get_rank() == 0, 0.1)

    batch["input_ids"][0, 0] = model.config.image_token_id
    with pytest.raises(ValueError, match=r"\d+ image tokens, but its encoder gives"):
        model(**hf.shard_batch(batch, ring))

    model = _model("phi4_multimodal")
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
    model = _model("qwen3_vl")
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

    model = _model("phi4_multimodal")
    batch, ring = _rings_of_one(model, "audio")
    both = _embedded(model, batch) | {"input_ids": batch["input_ids"]}
    with pytest.raises(ValueError, match="Pass no inputs_embeds"):
        model(**hf.shard_batch(both, ring))


def test_all_rings_refuse_embeddings_beside_one_rings_media(ranks):
    ranks.run(2, _embeddings_beside_media)


def _rings_that_would_use_different_weights():
    model = _model("llava")
    batch = _first_document(model, *(() if dist.get_rank() else ["image"]))
    with mock.patch.dict(ENCODERS):
        del ENCODERS["llava"]
        _, ring = _rings_of_one(model)
    with pytest.raises(ValueError, match=r"cannot take pixel_values .* never compared"):
        model(**hf.shard_batch(batch, ring))

    whole = init_device_mesh("cpu", (2,))
    model = _model("nemotron_h_omni")
    batch = _first_document(model, ("image", "video")[dist.get_rank()])
    hf.enable(model)
    with pytest.raises(ValueError, match="different kinds of media"):
        fully_shard(model, mesh=whole)(**hf.shard_batch(batch, ring))

    model = _model("deepseek_ocr2")
    batch = _first_document(model, "image")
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
        _assert_same(gradients(model), gradients(reference))


def _units_in_a_loop(name, kind, also):
    model = _model(name)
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
    reference = _model("paddleocr_vl")
    batch, model = padded(sample(reference, "image")), copy.deepcopy(reference)
    hf.enable(model)
    _sharded_as_by_accelerate(model, ("linear_1", "linear_2"))
    reference(**batch).loss.backward()
    model(**hf.shard_batch(batch)).loss.backward()
    _assert_same(gradients(model), gradients(reference))


def test_fsdp_takes_unequal_shares_with_units_in_a_loop(ranks):
    ranks.run(2, _ranks_with_unequal_shares)


def _train_apertus(folder, is_sharded):
    """Trainer's own wrapping makes units of its embeddings and of its tokenizer's blocks."""
    model = _model("apertus1p5")
    batches = [_first_document(model, *x) for x in (["image"], [], ["audio"], ["image"], [], [])]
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
        _assert_same(found, expected, 1e-3)


def _routes_of_granite_docling():
    model, fine = _model("granite_docling"), {"fine_route": True}
    coarse, text = _first_document(model, "image"), _first_document(model)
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


def _draws_in_the_encoder():
    model, drawn = _model("voxtral"), []
    batch, encoder = padded(sample(model, "audio")), model.base_model.audio_tower
    hf.enable(model)
    encoder.register_forward_pre_hook(lambda _, args: drawn.append(torch.rand(len(args[0]))))
    torch.manual_seed(0)
    model(**hf.shard_batch(batch))
    after = torch.rand(()).item()

    encoder.layerdrop = 0.1
    with pytest.raises(ValueError, match="layerdrop of Voxtral"):
        model(**hf.shard_batch(batch))
    encoder.eval()
    model(**hf.shard_batch(batch))
    return drawn[0][0].item(), after


def test_ranks_draw_apart_in_the_encoder_and_alike_after_it(ranks):
    within, after = zip(*ranks.run(2, _draws_in_the_encoder), strict=True)
    assert (len(set(within)), len(set(after))) == (2, 1)


def _shards_that_are_cast():
    """`Trainer` casts a shard's floats under DeepSpeed, and users cast them by hand."""
    model = _model("llama4")
    batch = padded(sample(model, "image"))
    model.bfloat16()
    expected = model(**batch | {"pixel_values": batch["pixel_values"].bfloat16()}).loss
    hf.enable(model)
    shard = pickle.loads(pickle.dumps(hf.shard_batch(batch)))
    pixels = shard["pixel_values"].to("meta", torch.bfloat16, non_blocking=True)
    assert (pixels.shape, pixels.dtype) == (batch["pixel_values"].shape, torch.bfloat16)
    floats = [name for name, x in shard.items() if torch.is_tensor(x) and x.is_floating_point()]
    for cast in ({"pixel_values": pixels}, {name: shard[name].bfloat16() for name in floats}):
        torch.testing.assert_close(model(**shard | cast).loss, expected, rtol=2e-2, atol=0)
    with pytest.raises(AttributeError, match=r"before hf\.shard_batch"):
        pixels.flip(0)


def test_pixels_on_the_host_follow_a_cast(ranks):
    ranks.run(2, _shards_that_are_cast)


def _in_mixed_precision():
    """Llama 4's encoder takes pixels in no other dtype than that of its weights."""
    model = _model("llama4")
    batch = padded(sample(model, "image"))
    expected = model(**batch).loss
    hf.enable(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    torch.testing.assert_close(model(**hf.shard_batch(batch)).loss, expected, rtol=2e-2, atol=0)


def test_pixels_follow_fsdps_mixed_precision(ranks):
    ranks.run(2, _in_mixed_precision)


def _collate(samples):
    pad = torch.nn.utils.rnn.pad_sequence
    batch = {
        name: pad([x[name][0] for x in samples], True, -100 * (name == "labels"))
        for name in ("input_ids", "attention_mask", "labels", "mm_token_type_ids")
    }
    for name in ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw"):
        if parts := [x[name] for x in samples if name in x]:
            batch[name] = torch.cat(parts)
    if dist.get_rank() % 2 and "pixel_values_videos" in batch:  # A ring takes its first rank's.
        batch["pixel_values_videos"] += 1
    return batch


def _train(folder, ring_size=None):
    model = _model("qwen3_vl")
    kinds = (["video"], [], ["image"], ["image", "video"], [], ["video"], [], ["image"])
    samples, start = [_first_document(model, *x) for x in kinds], weights(model)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1 if ring_size else 2,
        per_device_eval_batch_size=1 if ring_size else 2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="sgd",  # Adam would hide a constant factor.
        learning_rate=0.1,
        max_grad_norm=0,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    options = {"train_dataset": samples, "data_collator": _collate}
    kind = partial(hf.RingTrainer, ring_size=ring_size) if ring_size else transformers.Trainer
    trainer = kind(model, arguments, **options)
    with mock.patch("ring_attention.hf.accelerator.loaders._PIECE", 1000):
        losses = [trainer.train().training_loss, trainer.evaluate(samples[:4])["eval_loss"]]
    updates = {name: x - start[name] for name, x in weights(model).items()}
    return updates | {"loss": torch.tensor(losses)}


def test_ring_trainer_makes_one_processs_updates(ranks, tmp_path):
    pytest.importorskip("accelerate")
    (expected,) = ranks.run(1, as_under_torchrun, _train, tmp_path)
    for found in ranks.run(4, as_under_torchrun, _train, tmp_path, 2):
        _assert_same(found, expected, 1e-3)


def _train_under_zero(folder, name, kinds, ring_size=None, stage=3):
    """A batch for each of `kinds`, of which two make a step. Without a ring, one stock process."""
    from trainer_runs import forget_deepspeed, zero_config

    forget_deepspeed()
    model = _model(name)
    batches, start = [_first_document(model, *x.split()) for x in kinds], weights(model)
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
        _assert_same(found, expected, 1e-3)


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
    model = _model(name)
    for kind in ENCODERS[name]:
        drawn = sample(model, kind)
        twice = Sample({x: torch.cat([y, y]) for x, y in drawn.media.items()}, drawn.documents * 2)
        assert _calls(model, drawn) == _calls(model, twice)


# What is refused.


def _refusals():
    model = _model("qwen3_vl")
    batch = padded(sample(model, "video"))
    hf.enable(model)
    with mock.patch.dict(ENCODERS, qwen3_vl={"image": ENCODERS["qwen3_vl"]["image"]}):
        shard = hf.shard_batch(batch)
        with pytest.raises(ValueError, match=r"cannot take pixel_values_videos .* never compared"):
            model(**shard)
    with pytest.raises(ValueError, match="no mm_token_type_ids"):
        model(**hf.shard_batch(batch | {"mm_token_type_ids": None}))
    embeddings = model.get_input_embeddings()(batch["input_ids"]).detach()
    with pytest.raises(ValueError, match="needs input_ids"):
        model(**hf.shard_batch(batch | {"input_ids": None, "inputs_embeds": embeddings}))

    model = _model("gemma4")
    batch = padded(sample(model, "audio"))
    hf.enable(model)
    with pytest.raises(ValueError, match="did not encode the batch's audio"):
        model(**hf.shard_batch(batch | {"input_features": None, "input_values": torch.ones(3, 9)}))
    cut_short = {name: x[:, :8] for name, x in batch.items() if not name.startswith("input_feat")}
    with pytest.raises(ValueError, match=r"\d+ audio tokens, but its encoder gives .* truncate"):
        model(**hf.shard_batch(batch | cut_short))

    model = _model("paligemma")
    batch = padded(sample(model, "image"))
    hf.enable(model)
    batch["token_type_ids"][0, 2] = 1
    with pytest.raises(ValueError, match="one run of such tokens"):
        model(**hf.shard_batch(batch))

    model = _model("llava")
    with mock.patch.dict(ENCODERS):
        del ENCODERS["llava"]
        hf.enable(model)
    with pytest.raises(ValueError, match=r"cannot take pixel_values .* never compared"):
        model(**hf.shard_batch(padded(sample(model, "image"))))


def test_refuses_on_every_rank_what_it_would_get_wrong(ranks):
    ranks.run(3, _refusals)


def _media_that_differ_in_one_place():
    generator, ids = torch.Generator().manual_seed(0), torch.ones(1, 30, dtype=torch.long)
    for name, shape in {
        "pixel_values_videos": (9001, 96),
        "input_features": (3, 128, 3001),
        "input_values": (1, 300_007),
    }.items():
        same = torch.randn(shape, generator=generator)
        hf.shard_batch({"input_ids": ids, name: same * (1 + 1e-7 * dist.get_rank())})
        for place in (100_003, -1):
            other = same.clone()
            other.view(-1)[place] += dist.get_rank()
            with pytest.raises(ValueError, match=f"disagree on {name}"):
                hf.shard_batch({"input_ids": ids, name: other})


def test_the_ranks_compare_all_of_their_media(ranks):
    ranks.run(2, _media_that_differ_in_one_place)


def test_media_that_are_shaped_like_tokens_stay_whole():
    ids, mask = torch.ones(2, 9, dtype=torch.long), torch.ones(2, 8)
    sound = {"input_values": torch.ones(2, 8), "padding_mask": mask}
    assert hf.shard_batch({"input_ids": ids, **sound})["padding_mask"] is mask
    assert media_in({"input_ids": ids, "padding_mask": mask}) == {}
