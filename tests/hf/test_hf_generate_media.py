"""`hf.generate` on a prompt with images, video or sound, and on a second turn after it."""

import copy

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

import sweep_models
from oracle import error
from ring_attention import hf
from ring_attention.hf.verify.compare_media import padded
from ring_attention.hf.verify.samples import Sample, sample
from ring_attention.hf.verify.tiny_encoders import TEXT, tiny_multimodal_model

WITH = {
    "qwen3_vl": ("image", "video"),
    "qwen3_5": ("video",),
    "gemma4": ("image", "video", "audio"),
    "llava_onevision": ("video",),
    "voxtral": ("audio",),
    "qwen3_omni_moe_thinker": ("video", "audio"),
}
OPTIONS = {
    "max_new_tokens": 3,
    "return_dict_in_generate": True,
    "output_logits": True,
    "eos_token_id": None,
    "suppress_tokens": list(range(TEXT.start)),  # A random model would emit placeholders.
}


def _setting(name):
    """The stock model, an enabled one, and two prompts of which the second is padded."""
    stock = tiny_multimodal_model(sweep_models.default_config(name, "media")).eval()
    model = copy.deepcopy(stock)
    hf.enable(model, require_ring=True)
    drawn = sample(stock, *WITH[name])
    batch = padded(Sample({}, drawn.documents[::2]), left=True)
    del batch["labels"]
    rows = {name: torch.stack([x[0, :-1], x[1, 1:]]) for name, x in batch.items()}
    return stock, model, rows, drawn.media


def _assert_same(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4


def _two_turns(name):
    stock, model, rows, media = _setting(name)
    first = hf.generate(model, **rows, **media, **OPTIONS)
    _assert_same(first, stock.generate(**rows, **media, **OPTIONS))

    ids = torch.cat([first.sequences, torch.tensor([TEXT[:4], TEXT[4:8]])], 1)
    more = ids.shape[1] - rows["input_ids"].shape[1]
    rows = {name: F.pad(x, (0, more), value=name == "attention_mask") for name, x in rows.items()}
    rows["input_ids"], cache = ids, first.past_key_values
    second = hf.generate(model, ids, rows["attention_mask"], past_key_values=cache, **OPTIONS)
    _assert_same(second, stock.generate(**rows, **media, **OPTIONS))
    with pytest.raises(ValueError, match=r"got a cache and .* leave the cache out"):
        hf.generate(model, **rows, **media, past_key_values=cache, **OPTIONS)


@pytest.mark.parametrize("name", WITH)
def test_gives_stocks_tokens_over_two_turns(ranks, name):
    ranks.run(3, _two_turns, name)


def _equal_tokens_with_other_images():
    stock, model, rows, media = _setting("qwen3_vl")
    ids = torch.tensor(
        [[stock.config.vision_start_token_id, *[stock.config.image_token_id] * 2, *TEXT[:3]]] * 2
    )
    batch = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == stock.config.image_token_id).long(),
        "pixel_values": media["pixel_values"][:16],
        "image_grid_thw": torch.tensor([[1, 2, 4]] * 2),
    }
    options = {**OPTIONS, "do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(0)
    found = hf.generate(model, **batch, **options)
    torch.manual_seed(0)
    _assert_same(found, stock.generate(**batch, **options))
    assert error(found.logits[0][0], found.logits[0][2]) > 1e-2

    # The same question about each image: only the cache tells the rows apart.
    cache = hf.generate(model, **batch, **OPTIONS | {"max_new_tokens": 1}).past_key_values
    text = torch.cat([ids, torch.tensor([TEXT[3:6]] * 2)], 1)
    whole = batch | {
        "input_ids": text,
        "mm_token_type_ids": F.pad(batch["mm_token_type_ids"], (0, 3)),
    }
    answers = hf.generate(model, text, past_key_values=cache, **OPTIONS)
    _assert_same(answers, stock.generate(**whole, **OPTIONS))
    with pytest.raises(ValueError, match="mm_token_type_ids is no tensor of shape"):
        hf.generate(model, **batch | {"mm_token_type_ids": rows["mm_token_type_ids"]}, **options)


def test_only_the_copies_of_a_prompt_are_read_once(ranks):
    ranks.run(3, _equal_tokens_with_other_images)
