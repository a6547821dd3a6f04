"""Vision-language models with images, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")

import transformers

from gradients import assert_same, mean_over_ranks
from ring_attention import hf
from tiny_models import step, tokens

IMAGE = 1
_TEXT = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
_GEMMA = {**_TEXT, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_AXES = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
_GEMMA_VISION = {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {
    **_VISION,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
CONFIGS = {
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": {**_GEMMA_VISION, "image_size": 8, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    },
    "gemma4": {
        "text_config": {
            **_GEMMA,
            "use_bidirectional_attention": "vision",
            "global_head_dim": 16,
            "vocab_size_per_layer_input": 50,
            "hidden_size_per_layer_input": 8,
        },
        "vision_config": {
            **_GEMMA_VISION,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "pooling_kernel_size": 2,
            "position_embedding_size": 8,
        },
        "image_token_id": IMAGE,
    },
    "qwen3_vl": {
        "text_config": {**_TEXT, "rope_parameters": _AXES},
        "vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": [0]},
        "image_token_id": IMAGE,
    },
    "qwen3_5": {
        "text_config": {
            **_TEXT,
            "rope_parameters": _AXES,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        "vision_config": _QWEN_VISION,
        "image_token_id": IMAGE,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
for _dense in ("qwen3_vl", "qwen3_5"):
    _text = {**CONFIGS[_dense]["text_config"], **_EXPERTS, "output_router_logits": True}
    CONFIGS[f"{_dense}_moe"] = {**CONFIGS[_dense], "text_config": _text}


def _model(family):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    with torch.no_grad():
        for weight in model.parameters():  # Gemma 3's projection of images starts at zero.
            weight.add_(0.05 * torch.randn_like(weight))
    return model


def _batch(family, starts):
    """Two rows, one padded, with an image of four tokens at each (row, token) of `starts`."""
    ids, mask, count = tokens(2, 23), torch.arange(23) < torch.tensor([[23], [20]]), len(starts)
    for row, start in starts:
        ids[row, start : start + 4] = IMAGE
    is_image = (ids == IMAGE).long()
    batch = {
        "input_ids": ids * mask,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask | (ids == IMAGE), -100),
        "token_type_ids" if family == "gemma3" else "mm_token_type_ids": is_image,
    }
    if not count:
        return batch
    torch.manual_seed(1)
    if family == "gemma3":
        return batch | {"pixel_values": torch.randn(count, 3, 8, 8)}
    if family == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(count, -1, -1)
        return batch | {"pixel_values": torch.rand(count, 16, 12), "image_position_ids": places}
    grids = torch.tensor([[1, 4, 4], [1, 2, 8], [1, 8, 2], [1, 4, 4]])[:count]
    return batch | {"pixel_values": torch.randn(16 * count, 24), "image_grid_thw": grids}


def _same(found, expected):
    """A key's bias in the image encoder has no true gradient."""
    assert found.keys() == expected.keys()
    names = [name for name in expected if not name.endswith("k_proj.bias")]
    assert_same(*({name: x[name] for name in names} for x in (found, expected)), 1e-4)


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def _with_images(family, device="cpu"):
    reference, model = _model(family).to(device), _model(family).to(device)
    hf.enable(model)
    encoded = []
    encoder = getattr(model.model, "visual", None) or model.model.vision_tower
    encoder.register_forward_pre_hook(
        lambda _, args, named: encoded.append(args[0] if args else named["pixel_values"]),
        with_kwargs=True,
    )
    # Images that straddle shards; one image, which leaves ranks none; and text alone.
    for starts in ([(0, 2), (0, 10), (0, 17), (1, 6)], [(1, 1)], []):
        batch = {name: x.to(device) for name, x in _batch(family, starts).items()}
        expected = step(reference, batch)
        _same(mean_over_ranks(step(model, hf.shard_batch(batch))), expected)
        if starts:
            patches = (encoded.pop() != 1).sum()  # A blank is all ones.
            dist.all_reduce(patches)
            assert patches == batch["pixel_values"].numel()


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_trains_and_generates_as_before_without_a_ring(family):
    reference, model, batch = _model(family), _model(family), _batch(family, [(0, 2)])
    hf.enable(model)
    _same(step(model, batch), step(reference, batch))
    prompt = {name: x[:1] if x.shape == (2, 23) else x for name, x in batch.items()}
    del prompt["labels"]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (m.eval().generate(**prompt, **options).logits for m in (model, reference))
    assert_same(dict(enumerate(found)), dict(enumerate(expected)), 1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_matches_one_process_and_encodes_each_image_once(ranks, family):
    ranks.run(3, _with_images, family)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl_moe"])
def test_two_nccl_ranks_match_one_process(nccl_ranks, family):
    nccl_ranks.run(2, _with_images, family, "cuda")


def _given_positions_and_packing():
    model, batch = _model("qwen3_vl"), _batch("qwen3_vl", [(0, 2), (0, 14)])
    row = {name: x[:1] if x.shape == (2, 23) else x for name, x in batch.items()}
    del row["attention_mask"]
    row["labels"][0, 10] = -100
    positions, _ = model.model.get_rope_index(
        row["input_ids"], row["mm_token_type_ids"], image_grid_thw=row["image_grid_thw"]
    )
    in_text = torch.cat([torch.arange(10), torch.arange(13)]).view(1, 1, 23)
    four_axes = {**row, "position_ids": torch.cat([in_text, positions])}
    whole, documents = step(model, row), step(model, four_axes)
    assert abs(whole["loss"] - documents["loss"]) > 1e-3
    hf.enable(model)
    for given, expected in (
        ({**row, "position_ids": positions}, whole),
        (four_axes, documents),
        ({**row, "cu_seq_lens_q": [0, 10, 23]}, documents),
    ):
        _same(mean_over_ranks(step(model, hf.shard_batch(given))), expected)

    with pytest.raises(ValueError, match="cannot take input_features"):
        model(**hf.shard_batch({**row, "input_features": row["pixel_values"]}))
    fewer = {"pixel_values": row["pixel_values"][:16], "position_ids": positions}
    with pytest.raises(ValueError, match="8 image tokens, but its encoder gives 4"):
        model(**hf.shard_batch(row | fewer | {"image_grid_thw": row["image_grid_thw"][:1]}))
    with pytest.raises(ValueError, match="disagree on pixel_values"):
        hf.shard_batch({**row, "pixel_values": row["pixel_values"] + dist.get_rank()})


def test_positions_on_axes_packing_and_refusals(ranks):
    ranks.run(3, _given_positions_and_packing)
