"""Video and sound, and the types and the ways of training that take them, against one process."""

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
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

pytest.importorskip("transformers")

import transformers

from gradients import mean_over_ranks, weights
from media_models import assert_same_step, first_document, media_config, media_model
from ring_attention import hf
from ring_attention.hf.features import media
from ring_attention.hf.media import cuts
from ring_attention.hf.media.encoders import ENCODERS, Encoder
from ring_attention.hf.media.entries import media_in
from ring_attention.hf.verify import compare_media as comparison
from ring_attention.hf.verify.compare_media import compare_kinds, padded
from ring_attention.hf.verify.samples import sample
from ring_attention.hf.verify.tiny_encoders import TEXT, tiny_multimodal_model
from tiny_models import as_under_torchrun, step

WITH = {
    "qwen3_vl": ("image", "video"),
    "qwen3_5": ("video",),
    "gemma4": ("image", "video", "audio"),
    "llava_onevision": ("image", "video"),
    "voxtral": ("audio",),
    "qwen3_omni_moe_thinker": ("image", "video", "audio"),
}


def _compare(name, *kinds, device="cpu"):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return compare_kinds(media_config(name), *kinds, device=device)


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
    model = media_model("qwen3_vl")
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
    model = media_model("llava")
    entries = sample(model, "image").media
    assert media.units_of(model, "image", entries) is not None
    model.model.vision_tower.norm = torch.nn.BatchNorm2d(3)
    assert media.units_of(model, "image", entries) is None
    assert media.units_of(model.eval(), "image", entries) is not None


def _matches(model, batch):
    expected = {name: x.clone() for name, x in step(model, batch).items()}
    model = copy.deepcopy(model)
    hf.enable(model)
    assert_same_step(mean_over_ranks(step(model, hf.shard_batch(batch))), expected)


def _sound_within_a_video():
    """The Omni models' processor takes a video's sound in turns with its frames."""
    model = media_model("qwen3_omni_moe_thinker")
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


# Randomness, dtypes and the trainer.


def _draws_in_the_encoder():
    model, drawn = media_model("voxtral"), []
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
    model = media_model("llama4")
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
    model = media_model("llama4")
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
    model = media_model("qwen3_vl")
    kinds = (["video"], [], ["image"], ["image", "video"], [], ["video"], [], ["image"])
    samples, start = [first_document(model, *x) for x in kinds], weights(model)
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
        assert_same_step(found, expected, 1e-3)


# What is refused.


def _refusals():
    model = media_model("qwen3_vl")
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

    model = media_model("gemma4")
    batch = padded(sample(model, "audio"))
    hf.enable(model)
    with pytest.raises(ValueError, match="did not encode the batch's audio"):
        model(**hf.shard_batch(batch | {"input_features": None, "input_values": torch.ones(3, 9)}))
    cut_short = {name: x[:, :8] for name, x in batch.items() if not name.startswith("input_feat")}
    with pytest.raises(ValueError, match=r"\d+ audio tokens, but its encoder gives .* truncate"):
        model(**hf.shard_batch(batch | cut_short))

    model = media_model("paligemma")
    batch = padded(sample(model, "image"))
    hf.enable(model)
    batch["token_type_ids"][0, 2] = 1
    with pytest.raises(ValueError, match="one run of such tokens"):
        model(**hf.shard_batch(batch))

    model = media_model("llava")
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
