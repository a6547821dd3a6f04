"""`hf.generate` on a ring gives what `model.generate` gives in one process."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytest.importorskip("transformers")

import transformers

from oracle import error
from ring_attention import hf
from ring_attention.hf.generation import decoder, keys
from ring_attention.hf.generation.cache import ShardedCache
from ring_attention.hf.verify.tiny_models import tiny_model
from ring_kernels.band import Band
from tiny_models import FAMILIES, make_model, padded, tokens

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def _prompts(length=14, device="cpu"):
    """Padding on the left, in the middle, and none."""
    ids, index = tokens(3, length), torch.arange(length)
    mask = torch.stack([index >= length // 3, index % 4 != 2, index >= 0]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def _models(family="llama", device="cpu", **changes):
    stock, model = (make_model(family, **changes).to(device).eval() for _ in range(2))
    hf.enable(model, require_ring=True)
    return stock, model


def _rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _compare(stock, model, batch, group=None, tolerance=1e-4, **options):
    torch.manual_seed(0)
    expected = stock.generate(**batch, **DETAILS, **options)
    torch.manual_seed(_rank() if group is None else group.rank())  # Only the first one's counts.
    found = hf.generate(model, **batch, group=group, **DETAILS, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < tolerance
    scores = [torch.stack(x.scores).softmax(-1) for x in (found, expected)]
    assert error(*scores) < 10 * tolerance
    return found.sequences


@contextlib.contextmanager
def _caches():
    made = []

    def make(*args):
        made.append(ShardedCache(*args))
        return made[-1]

    with mock.patch.object(decoder, "ShardedCache", make):
        yield made


def _greedy(family):
    with mock.patch.object(keys, "FIRST_ROOM", 1):  # The cache grows, and windows wrap.
        _compare(*_models(family), _prompts(), max_new_tokens=9)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_give_the_tokens_and_logits_of_one_process(ranks, family):
    ranks.run(2, _greedy, family)


def _text_prompts():
    config = transformers.AutoConfig.for_model("gemma4_unified")
    config.text_config.use_bidirectional_attention = "vision"
    stock, model = (tiny_model(config).eval() for _ in range(2))
    hf.enable(model)
    _compare(stock, model, _prompts(), max_new_tokens=7, eos_token_id=None)


def test_a_model_that_marks_images_in_its_mask_takes_plain_text(ranks):
    if "gemma4_unified" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a transformers that has Gemma 4's unified model")
    ranks.run(2, _text_prompts)


def _options():
    models = _models("qwen3")
    options = {"temperature": 2.0, "top_p": 0.9, "repetition_penalty": 1.3, "max_new_tokens": 5}
    _compare(*models, _prompts(), do_sample=True, num_return_sequences=2, **options)
    right = {name: x for name, x in padded(9).items() if name != "labels"}
    whole = _compare(*_models(), right, max_new_tokens=6)
    ends = [int(whole[0, 10]), int(whole[1, 11]), int(whole[2, 12])]
    assert _compare(*_models(), right, max_new_tokens=6, eos_token_id=ends).shape[1] <= 13
    _compare(*models, {"input_ids": tokens(1, 1)}, max_new_tokens=7)  # A rank has no prompt.
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    scaled = _models(rope_parameters=rope, max_position_embeddings=8)
    _compare(*scaled, _prompts(), max_new_tokens=3)


def test_sampling_end_tokens_a_tiny_prompt_and_scaled_positions(ranks):
    ranks.run(2, _options)


def _equal_rows():
    (stock, model), rows = _models("qwen3"), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    options = {"do_sample": True, "max_new_tokens": 3}
    _compare(stock, model, _prompts(), num_return_sequences=4, **options)
    repeated = {name: x[[0, 0, 0, 2, 2, 1, 2]] for name, x in _prompts().items()}
    repeated["attention_mask"][4, 0] = 0  # The same ids under another mask are another prompt.
    _compare(stock, model, repeated, **options)
    assert rows == [3, 12, 12, 5, 7, 7]


def test_equal_neighbouring_prompts_are_read_once(ranks):
    ranks.run(2, _equal_rows)


def test_under_autocast_the_cache_is_narrow_and_the_head_sees_one_token():
    (_, model), lengths = _models(), set()
    model.lm_head.register_forward_hook(lambda _, args, logits: lengths.add(logits.shape[1]))
    with _caches() as made, torch.autocast("cpu"):
        hf.generate(model, **_prompts(), max_new_tokens=2)
    assert {x.dtype for layer in made[0].layers for x in layer.keys.tensors} == {torch.bfloat16}
    assert lengths == {1}


def test_a_prompt_runs_in_tiles_and_a_new_token_does_not():
    (stock, model), lengths = _models(), []
    hf.save_memory(model, mlp_tiles=2)
    projection = model.model.layers[0].mlp.up_proj
    projection.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    _compare(stock, model, _prompts(14), max_new_tokens=3)
    assert lengths == [7, 7, 1, 1]


def test_without_a_process_group():
    _greedy("gpt_oss")


def _half_the_cache(device="cpu", **sizes):
    stock, model = _models("qwen3", device, **sizes)
    spy = mock.patch.object(Band, "__init__", autospec=True, side_effect=Band.__init__)
    with _caches() as made, spy as new_band:
        bands = []

        def count(ids, scores):
            bands.append(new_band.call_count)
            return scores

        _compare(stock, model, _prompts(200, device), max_new_tokens=9, logits_processor=[count])
    # Launches and their tables belong to a band. The first token comes from the prompt's pass.
    assert len(set(bands[-8:])) == 1
    windowed, full = (layer.keys for layer in made[0].layers)
    assert full.tensors[0].shape[1] == 100 + 4
    assert int(full.key_mask[2].sum()) == (200 + 8) // 2
    assert windowed.tensors[0].shape[1] <= 5 + 3
    return int(windowed.key_mask[2].sum())


def test_each_rank_holds_half_the_cache_and_a_step_makes_no_band(ranks):
    assert sum(ranks.run(2, _half_the_cache)) == 5


def _in_bf16(device):
    """The CUDA backend needs it. A tie may then fall either way, so the tokens are given."""
    stock, model = _models("qwen3", device, head_dim=128, initializer_range=0.05)
    batch, options = _prompts(300, device), {"max_new_tokens": 6, **DETAILS}
    expected = stock.generate(**batch, **options)
    found = hf.generate(
        model.bfloat16(),
        **batch,
        prefix_allowed_tokens_fn=lambda row, ids: [int(expected.sequences[row, len(ids)])],
        **options,
    )
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 3e-2


def test_bf16_gives_the_logits_of_fp32_within_rounding():
    _in_bf16("cpu")


@pytest.mark.gpu
def test_on_two_nccl_ranks_too(nccl_ranks):
    nccl_ranks.run(2, _in_bf16, "cuda")


@pytest.mark.gpu
def test_two_nccl_ranks_give_the_tokens_of_one_with_half_the_cache_each(nccl_ranks):
    assert sum(nccl_ranks.run(2, _half_the_cache, "cuda", head_dim=64)) == 5


def _streaming():
    (stock, model), batch, rank = _models(), _prompts(), dist.get_rank()
    expected, streamer = mock.Mock(), mock.Mock()

    def stop(ids, scores):
        return torch.full((len(ids),), ids.shape[1] == 17)

    whole = stock.generate(**batch, max_new_tokens=9, streamer=expected, stopping_criteria=[stop])
    own = {"streamer": streamer, "stopping_criteria": [stop]} if rank == 1 else {}
    assert torch.equal(hf.generate(model, **batch, max_new_tokens=9, **own), whole)
    if rank == 1:
        assert repr(streamer.mock_calls) == repr(expected.mock_calls)


def test_one_rank_may_stream_and_stop(ranks):
    ranks.run(2, _streaming)


def _rings_that_share_weights():
    import peft

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    stock, model = map(adapted, _models("mistral"))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.base_model.model.model.layers, model):
        fully_shard(part, mesh=mesh)
    (group, _), ring = dist.new_subgroups(1), dist.get_rank()
    _compare(stock, model, _prompts(8 + ring), group, max_new_tokens=2 + 3 * ring)
    streamer = mock.Mock(**{"put.side_effect": [None, OSError("closed")]}) if ring else None
    with pytest.raises((OSError, ValueError), match="closed"):
        hf.generate(model, tokens(1, 4), group=group, max_new_tokens=3, streamer=streamer)
    _compare(stock, model, _prompts(), max_new_tokens=2)


def test_rings_under_fsdp2_may_end_at_different_steps(ranks):
    pytest.importorskip("peft")
    ranks.run(2, _rings_that_share_weights)


def _one_rank_errs():
    (stock, model), wrong = _models(), dist.get_rank() == 1
    breaks = mock.Mock(**{"put.side_effect": [None, None, ValueError("closed")]})
    for message, ids, options in [
        ("num_beams=2", tokens(1, 6), {"num_beams": 2}),
        ("tokens outside", tokens(1, 6) + 50, {}),
        ("disagree on input_ids", tokens(1, 6, seed=1), {}),
        ("max_new_tokens", tokens(1, 6), {"max_new_tokens": 4}),
        ("closed", tokens(1, 6), {"streamer": breaks}),
    ]:
        own = {"input_ids": ids, **options} if wrong else {"input_ids": tokens(1, 6)}
        with pytest.raises(ValueError, match=message):
            hf.generate(model, **{"max_new_tokens": 3} | own)
    _compare(stock, model, _prompts(), max_new_tokens=2)


def test_one_ranks_error_is_raised_on_all_and_the_group_lives_on(ranks):
    ranks.run(2, _one_rank_errs)


@pytest.mark.parametrize(
    "options",
    [
        {"assistant_model": object()},
        {"cache_implementation": "paged"},
        {"guidance_scale": 2.0},
        {"max_new_token": 3},
        {"output_hidden_states": True},
        {"past_key_values": transformers.DynamicCache()},
        {"pixel_values": torch.ones(1)},
        {"prompt_lookup_num_tokens": 2},
        {"use_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_a_ring_cannot_honour_is_refused_by_name(options):
    with pytest.raises(ValueError, match=rf"hf.generate .*{next(iter(options))}"):
        hf.generate(_models()[1], tokens(1, 4), max_new_tokens=2, **options)


def test_a_misspelt_option_gets_the_right_name():
    with pytest.raises(ValueError, match=r"take max_new_token\. Did you mean max_new_tokens"):
        hf.generate(_models()[1], tokens(1, 4), max_new_token=2)


def test_a_model_that_a_ring_cannot_follow_is_refused():
    def refused(message, model, length=4):
        with pytest.raises(ValueError, match=message):
            hf.generate(model, tokens(1, length), max_new_tokens=6)

    stock, model = _models()
    refused("hf.enable", stock)
    refused("model.eval", model.train())
    model.eval().generation_config.num_beams = 3
    refused("Pass num_beams=1", model)
    chunked = {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 8}
    refused("attn_temperature_tuning", _models("llama4_text", **chunked)[1])
    refused("chunks", _models("llama4_text", **chunked, attn_temperature_tuning=False)[1])

    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
    rope = {"rope_type": "longrope", **factors}
    stock, model = _models("phi3", rope_parameters=rope, original_max_position_embeddings=8)
    refused("Pass max_new_tokens=5", model)
    first = _compare(stock, model, {"input_ids": tokens(1, 4)}, max_new_tokens=5)
    _compare(stock, model, {"input_ids": first}, max_new_tokens=2)


def _smollm(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    questions = ["What is the capital of France?", "My cat is called Miso. What is my cat called?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    options = {"max_new_tokens": 10, "stop_strings": ["Paris", "Miso"], "tokenizer": tokenizer}
    expected = model.generate(**batch, **options)
    hf.enable(model)
    found = hf.generate(model, **batch, **options)
    assert torch.equal(found, expected)
    return tokenizer.batch_decode(found[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def test_two_ranks_give_the_tokens_of_one_with_real_weights(ranks):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as failure:
        pytest.skip(f"needs {name} from the Hugging Face Hub: {failure}")
    first, second = ranks.run(2, _smollm, name)
    assert first == second
    assert first[0].endswith("Paris")
