"""`hf.completion_log_probs` against one process, which runs each completion by itself."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

from gradients import assert_same, gradients, mean_over_ranks
from oracle import error
from ring_attention import hf
from ring_attention.groups import ring_group
from tiny_models import make_model, tokens
from token_scores import whole_scores

LENGTHS = [(11, [4, 0, 7]), (5, []), (1, [3, 2]), (6, [1])]
# For each model, whether it computes a prompt once.
MODELS = {
    "full attention": (True, "llama", {}),
    "learned positions": (True, "gpt2", {}),
    "a window that hides nothing": (True, "gemma2", {"sliding_window": 25}),
    "a window that only a path fits in": (False, "mistral", {"sliding_window": 20}),
    "a short window": (False, "qwen3", {}),
    "a convolution": (False, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "positions of its own": (False, "roberta", {"is_decoder": True}),
    "seeing ahead": (False, "llama", {"is_causal": False}),
}


def _draw(lengths, seed=0):
    ids = iter(tokens(1, sum(n + sum(own) for n, own in lengths), seed)[0].tolist())
    prompts = [[next(ids) for _ in range(n)] for n, _ in lengths]
    return prompts, [[[next(ids) for _ in range(n)] for n in own] for _, own in lengths]


def _one_by_one(model, prompts, completions):
    def score(prompt, completion):
        ids = torch.tensor(prompt + completion, device=model.device)
        log_probs = model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(1)
        return log_probs.gather(1, ids[1:, None])[len(prompt) - 1 :, 0]

    return [[score(x, y) for y in own] for x, own in zip(prompts, completions, strict=True)]


def _step(model, scores):
    flat = torch.cat([x for own in scores for x in own])
    (flat * torch.linspace(-1, 2, len(flat), device=flat.device)).tanh().sum().backward()
    found = {name: x for name, x in gradients(model).items() if "key.bias" not in name}
    model.zero_grad()
    return {"log_probs": flat.detach().clone(), **found}


def _matches(name, lengths):
    shares, family, settings = MODELS[name]
    model, (prompts, completions) = make_model(family, **settings).eval(), _draw(lengths)
    expected = _step(model, _one_by_one(model, prompts, completions))
    hf.enable(model, require_ring=True)
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].numel()))
    scores = hf.completion_log_probs(model, prompts, completions)
    assert [[len(x) for x in own] for own in scores] == [own for _, own in lengths]
    assert_same(mean_over_ranks(_step(model, scores)), expected, 3e-5)
    return sum(seen), shares


@pytest.mark.parametrize("name", MODELS)
def test_matches_each_completion_by_itself(ranks, name):
    seen, shares = zip(*ranks.run(3, _matches, name, LENGTHS), strict=True)
    assert sum(seen) == (38 if shares[0] else 58)


@pytest.mark.parametrize("name", ["full attention", "a short window"])
@pytest.mark.parametrize(("size", "lengths"), [(1, LENGTHS), (3, [(1, [1])])])
def test_one_rank_and_fewer_tokens_than_ranks(ranks, name, size, lengths):
    ranks.run(size, _matches, name, lengths)


def _statistics():
    model, (prompts, completions) = make_model(), _draw([(11, [4, 7]), (1, [3])])

    def whole(prompt, completion):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return whole_scores(logits / 0.7, torch.tensor(completion))

    def step(scores):
        means = torch.cat([x.mean_logits for own in scores for x in own])
        return _step(model, [[x.log_probs + x.entropy for x in own] for own in scores]) | {
            "mean_logits": means
        }

    pairs = zip(prompts, completions, strict=True)
    expected = step([[whole(x, y) for y in own] for x, own in pairs])
    hf.enable(model)
    found = hf.completion_log_probs(model, prompts, completions, temperature=0.7, statistics=True)
    assert_same(mean_over_ranks(step(found)), expected, 3e-5)


def test_a_temperature_and_the_entropy(ranks):
    ranks.run(3, _statistics)


def _two_rings(kind):
    """Each ring has prompts of its own, and the wrapper averages over both."""
    model = make_model(tie_word_embeddings=True)
    batches = [_draw(LENGTHS), _draw([(200, [40, 9])], seed=1)]
    steps = [_step(model, _one_by_one(model, *batch)) for batch in batches]
    own = dist.get_rank() // 2
    expected = {name: (steps[0][name] + steps[1][name]) / 2 for name in list(steps[0])[1:]}
    hf.enable(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (4,))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
    wrapped = DistributedDataParallel(model) if kind == "ddp" else model
    found = _step(model, hf.completion_log_probs(wrapped, *batches[own], ring_group(2)))
    assert_same(found, expected | {"log_probs": steps[own]["log_probs"]}, 3e-5)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_rings_under_ddp_and_fsdp_need_no_correction(ranks, kind):
    ranks.run(4, _two_rings, kind)


def _with_lora():
    import peft

    targets = {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}
    model = peft.get_peft_model(make_model(), peft.LoraConfig(task_type="CAUSAL_LM", **targets))
    batch = _draw(LENGTHS)
    expected = _step(model, _one_by_one(model, *batch))
    hf.enable(model)
    wrapped = DistributedDataParallel(model)
    assert_same(_step(model, hf.completion_log_probs(wrapped, *batch)), expected, 3e-5)


def test_lora(ranks):
    pytest.importorskip("peft")
    ranks.run(3, _with_lora)


def _bad_input():
    model, good = make_model(), ([[3, 4]], [[[5], [6, 7]]])
    with pytest.raises(ValueError, match=r"Call hf.enable\(\)"):
        hf.completion_log_probs(model, *good)
    hf.enable(model)
    for *bad, message in (
        ([[3], [4]], [[[5]]], "one list of completions for each prompt"),
        ([[3]], [[5, 6]], r"completions\[0\]\[0\] has shape \(\)"),
        (["Why?"], [["So."]], r"prompts\[0\] is a str"),
        ([[3.0]], [[[5]]], "dtype torch.float32"),
        ([[]], [[[5]]], "bos_token_id"),
        ([[3]], [[]], "no completion"),
        ([[3]], [[[5], [6, -100]]], r"completions\[0\]\[1\] has the id -100"),
        ([[50]], [[[5]]], "has the id 50"),
        ([[3, 4]], [[[5, 6], [7]]], "hold different batches"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            hf.completion_log_probs(model, *(bad if dist.get_rank() == 1 else good))
    with pytest.raises(ValueError, match="mask follows from the prompts"):
        hf.completion_log_probs(model, *good, mask=None)
    slip = {"temprature": 0.7} if dist.get_rank() == 1 else {}
    with pytest.raises((TypeError, ValueError), match=r"take temprature.*mean temperature.*layout"):
        hf.completion_log_probs(model, *good, **slip)
    assert len(hf.completion_log_probs(model, *good, layout="striped")[0]) == 2


def test_one_ranks_bad_input_raises_on_all(ranks):
    ranks.run(3, _bad_input)


@pytest.mark.gpu
def test_on_a_gpu_it_is_as_accurate_as_eager_attention():
    exact = make_model(head_dim=128, hidden_size=256, initializer_range=0.05).cuda()
    model, batch = copy.deepcopy(exact).bfloat16(), _draw([(700, [130, 1, 300]), (90, [64, 200])])
    true, usual = (_step(x, _one_by_one(x, *batch)) for x in (exact, model))
    hf.enable(model)
    for name, x in _step(model, hf.completion_log_probs(model, *batch)).items():
        assert error(x, true[name]) < 1.5 * error(usual[name], true[name]), name
