"""Slips around a Hugging Face model: each is right, or raises on every rank with its fix."""

import copy
import gc
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

pytest.importorskip("transformers")

import transformers
from transformers.integrations.neftune import activate_neftune

from gradients import assert_same, gradients, mean_over_ranks
from ring_attention import Ring, hf, masks
from ring_attention.groups import own_group
from ring_attention.nn import next_token_labels, with_halo
from tiny_models import (
    HAS_TENSOR_PARALLELISM,
    as_under_torchrun,
    load_spread,
    make_model,
    packed,
    padded,
    plain,
    step,
    tokens,
    unpacked,
)

_ROUTER = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
_LFM2 = {"layer_types": ["conv", "full_attention"]}


def _enabled(*args, **settings):
    model = make_model(*args, **settings).eval()
    hf.enable(model)
    return model


def _averaged(found):
    """The loss is left as it is, since it must be the whole's on every rank."""
    return {"loss": found.pop("loss"), **mean_over_ranks(found)}


def _matches(model, shard, expected, limit=3e-5):
    assert_same(_averaged(step(model, shard)), expected, limit)


def _logits(model, batch, **ring_options):
    shard = hf.shard_batch(batch, **ring_options)
    return shard["ring"].unshard(model(**shard).logits.detach())


# What must be equal.


def _different_data():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"disagree on input_ids.*DistributedSampler"):
        hf.shard_batch(plain(seed=next(iter(DistributedSampler(range(8))))))
    hf.shard_batch(plain(seed=next(iter(DistributedSampler(range(8), 1, 0)))))

    embedded = F.pad(torch.full((2, 23, 31), 1.0 + rank), (1, 0))
    for name, value in {
        "inputs_embeds": embedded,
        "pixel_values": embedded,
        "listed": [torch.ones(3), torch.full((5,), rank)],
        "nested": {"scale": 1 + rank},
    }.items():
        with pytest.raises(ValueError, match=f"disagree on {name}"):
            hf.shard_batch({**plain(), name: value})
    with pytest.raises(ValueError, match="which entries"):
        hf.shard_batches([plain()] * (1 + rank))
    hf.shard_batch({"inputs_embeds": torch.ones(2, 23, 32) + 1e-6 * rank})  # Only rounding.
    hf.shard_batch(plain(seed=rank), check=False)

    model, shard = _enabled(), hf.shard_batch(plain())
    with pytest.raises(ValueError, match="pass labels on all of them or on none"):
        model(**shard | {"labels": shard["labels"] if rank else None})
    assert model(**shard | {"labels": None}).loss is None


def _floats_that_differ_in_one_token():
    rank, generator = dist.get_rank(), torch.Generator().manual_seed(0)
    ids, noise = torch.ones(2, 500, dtype=torch.long), torch.randn(2, 500, 8, generator=generator)
    for name, same in {
        "inputs_embeds": noise.bfloat16(),
        "loss_weights": torch.ones(2, 500),
        "teacher_logits": noise,
        "pixel_values": noise.flatten(0, 1),
        "labels": noise[..., 0].contiguous(),
    }.items():
        other = same.clone()
        other[1, 3] -= 4 * rank
        with pytest.raises(ValueError, match=f"disagree on {name}.*DistributedSampler"):
            hf.shard_batches([{"input_ids": ids, name: x} for x in (same, other)])
        hf.shard_batch({"input_ids": ids, name: other}, check=False)
        rounded = same * (1 + rank * torch.finfo(same.dtype).eps)
        rounded[0, 0] = -torch.inf
        hf.shard_batch({"input_ids": ids, name: rounded})


def test_floats_of_a_batch_are_compared_for_every_token(ranks):
    ranks.run(2, _floats_that_differ_in_one_token)


def _different_weights():
    model, shard = _enabled(), hf.shard_batch(plain())
    model.lm_head.weight.data *= 1 + dist.get_rank()
    with pytest.raises(ValueError, match=r"disagree on the weights.*DDP"):
        model(**shard)

    for wrapped in (_enabled(), DistributedDataParallel(_enabled())):
        optimizer = torch.optim.AdamW(wrapped.parameters(), lr=1e-4)
        wrapped(**shard).loss.backward()
        optimizer.step()
        if isinstance(wrapped, DistributedDataParallel):
            wrapped(**shard).loss.backward()
        else:
            with pytest.raises(ValueError, match=r"disagree on the weights.*DDP"):
                wrapped(**shard)

    model = _enabled(num_hidden_layers=8)
    model.model.layers[2 + dist.get_rank()].forward = lambda hidden, *_, **__: hidden
    with pytest.raises(ValueError, match="run the same layers"):
        model(**shard)


# A shard and the sequence.


def _dropped_ring():
    expected, shard = step(make_model(), plain()), hf.shard_batch(plain())
    for model in (make_model(), _enabled()):
        for args, kwargs in (
            ((), {"input_ids": shard["input_ids"], "labels": shard["labels"]}),
            ((shard["input_ids"],), {}),
            ((), {"inputs_embeds": torch.ones(2, 12, 32), "position_ids": shard["position_ids"]}),
        ):
            with pytest.raises(ValueError, match=r"without its ring.*model\(\*\*shard\)"):
                model(*args, **kwargs)
        model(shard["input_ids"].clone())
    _matches(model, shard, expected)


def _by_hand(batch, ring):
    whole = batch | {"shift_labels": next_token_labels(batch["labels"])}
    whole["position_ids"] = torch.arange(ring.seq_len).expand_as(batch["labels"])
    return {name: x.chunk(ring.size, 1)[ring.rank].clone() for name, x in whole.items()} | {
        "ring": ring
    }


def _cut_by_hand():
    """The labels fall unevenly, and these shards come with no divisor."""
    model, batch = _enabled(), padded(28)
    with pytest.raises(ValueError, match="chose its own layout"):
        model(**_by_hand(padded(52), Ring(52)))
    _matches(model, _by_hand(batch, Ring(28, layout="contiguous")), step(make_model(), batch))
    with pytest.raises(ValueError, match="another layout"):
        model(**hf.shard_batch(batch) | {"ring": Ring(28, layout="striped")})


def _kept_logits():
    model, shard = _enabled(), hf.shard_batch(plain())
    for kept in (2, torch.tensor([3, 0])):
        for labels in (None, shard["labels"]):
            with pytest.raises(ValueError, match=r"logits_to_keep.*unshard"):
                model(**shard | {"labels": labels}, logits_to_keep=kept)
    found = shard["ring"].unshard(model(**shard, logits_to_keep=0).logits)[:, -2:]
    assert_same({0: found}, {0: make_model()(tokens(2, 23), logits_to_keep=2).logits})


def _without_odd(labels):
    return labels.masked_fill_(labels % 2 == 1, -100)


class _Masking(transformers.LlamaForCausalLM):
    def forward(self, input_ids, masked, **kwargs):
        for name in masked:
            _without_odd(kwargs[name])
        return super().forward(input_ids, **kwargs)


def _changed_labels():
    model, shard = _enabled(), hf.shard_batch(plain())
    with pytest.raises(ValueError, match="change shift_labels too"):
        model(**shard | {"labels": _without_odd(shard["labels"].clone())})
    model.__class__ = _Masking
    hf.enable(model)
    with pytest.raises(ValueError, match="change shift_labels too"):
        model(**shard, masked=["labels"])

    batch = {**plain(), "labels": _without_odd(tokens(2, 23))}
    expected = step(make_model(), batch)
    _matches(model, hf.shard_batch(batch) | {"masked": []}, expected)
    both = {"masked": ["labels", "shift_labels"], "num_items_in_batch": None}
    _matches(model, hf.shard_batch(plain()) | both, expected)


class _NewConfig(transformers.LlamaConfig):
    model_type = "in_no_table"


def _shift(x):
    return F.pad(x, (0, 0, 1, -1))


class _ShiftingMLP(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x + _shift(x))


class _LayerWithAHalo(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, x, *args, ring=None, **kwargs):
        x = x + (_shift(x) if ring is None else with_halo(_shift, x, ring, 1))
        return super().forward(x, *args, ring=ring, **kwargs)


class _CountingRotary(transformers.models.llama.modeling_llama.LlamaRotaryEmbedding):
    def forward(self, x, position_ids):
        return super().forward(x, torch.arange(x.shape[1])[None])


def _new_model(part=None, kind=None, config=_NewConfig):
    """Its weights are as small as at the start of training, so a fault hardly shows in the loss."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config(vocab_size=50, num_hidden_layers=2, **sizes))
    if part is not None:
        model.model.get_submodule(part).__class__ = kind
    return model


def _types_that_were_never_compared():
    shard = hf.shard_batch(plain())
    for part, kind in (("layers.1.mlp", _ShiftingMLP), ("rotary_emb", _CountingRotary)):
        for config, dtype in (
            (_NewConfig, torch.float32),
            (transformers.LlamaConfig, torch.bfloat16),
        ):
            model = _new_model(part, kind, config).to(dtype)
            hf.enable(model)
            for _ in range(2):
                with pytest.raises(ValueError, match=f"its {kind.__name__} gives.*with_halo"):
                    model(**shard)
            assert model.training
            assert model(**plain()).loss > 0

    for model in (_new_model(), _new_model("layers.0", _LayerWithAHalo)):
        expected = step(model, plain())
        hf.enable(model)
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
        assert_same(step(model, shard), expected, 1e-4)
        with mock.patch.object(Ring, "gather", side_effect=AssertionError("a second trial")):
            model(**shard)
    hf.enable(model := _new_model())
    torch.compiler.reset()
    with pytest.raises(Exception, match="Run one shard uncompiled"):
        torch.compile(model, backend="eager", fullgraph=True)(**shard)
    expected = model(**shard).loss
    for fullgraph in (True, False):
        torch.compiler.reset()
        found = torch.compile(model, backend="eager", fullgraph=fullgraph)(**shard).loss
        torch.testing.assert_close(found, expected)
        hf.enable(model)  # It awaits a trial again.
    hf.enable(model := _new_model().bfloat16())
    assert model.model(**shard).last_hidden_state.isfinite().all()


def _noise_in_a_model_that_is_compiled_whole():
    torch.compiler.reset()
    model, graphs = make_model(num_hidden_layers=1), []
    model.model.embed_tokens.weight.data.zero_()
    activate_neftune(model, 5)
    hf.enable(model)
    shard = hf.shard_batch(plain(128)) | {"output_hidden_states": True}
    with pytest.raises(Exception, match="Compile the model without fullgraph"):
        torch.compile(model, backend="eager", fullgraph=True)(**shard)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    noise = compiled(**shard).hidden_states[0].detach()
    assert any("ring_attention" in graph.code for graph in graphs)
    assert noise.abs().max() == pytest.approx(5 / (128 * 32) ** 0.5, rel=0.03)
    first, second = shard["ring"].gather(noise[0, 0].tolist())
    assert first != second
    assert len(set(shard["ring"].gather(torch.rand(()).item()))) == 1


# Losses.


def _answer_only(length, seed=0):
    batch = plain(length, seed)
    return {**batch, "labels": batch["labels"].masked_fill(torch.arange(length) < length - 3, -100)}


def _the_loss_on_every_rank():
    model, batch = _enabled(), _answer_only(24)
    expected, shard = step(make_model(), batch), hf.shard_batch(batch)
    _matches(model, shard, expected)
    for loss in (hf.loss(model, shard), model(**shard, return_dict=False)[0]):
        torch.testing.assert_close(loss, expected["loss"])

    batch["labels"] = batch["labels"].clamp(max=1)
    expected = step(make_model("llama", "TokenClassification").eval(), batch)
    _matches(_enabled("llama", "TokenClassification"), hf.shard_batch(batch), expected, 1e-4)


def _micro_batches_with_a_router_loss():
    batches = [plain(seed=seed) for seed in range(4)]
    alone, model = make_model("gpt_oss", **_ROUTER), _enabled("gpt_oss", **_ROUTER)
    expected = sum(alone(**batch).loss for batch in batches) / 4
    found = sum(model(**shard).loss for shard in hf.shard_batches(batches))
    for loss in (expected, found):
        loss.backward()
    found = _averaged({"loss": found.detach(), **gradients(model)})
    assert_same(found, {"loss": expected.detach(), **gradients(alone)}, 3e-5)


class _WideHead(nn.Linear):
    def forward(self, x):
        return F.linear(x.float(), self.weight.float())


def _a_head_in_fp32_on_a_bf16_body():
    model, shard = make_model().bfloat16(), hf.shard_batch(plain())
    model.lm_head.__class__ = _WideHead
    hf.enable(model)
    logits = _logits(model, plain())
    expected = -F.cross_entropy(logits[:, :-1].mT, plain()["labels"][:, 1:], reduction="none")
    assert_same({0: hf.log_probs(model, shard)[:, 1:]}, {0: expected}, 1e-6)


def _gpt2_in_tiles():
    model = make_model("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    expected = step(model, plain())
    hf.enable(model)
    hf.save_memory(model, offload=False, mlp_tiles=2)
    _matches(model, hf.shard_batch(plain()), expected)


# Masks.


def _documents_in_a_mask():
    batch, mask = packed([(7, 1, 15)]), masks.causal() & masks.documents([0, 7, 8, 23])
    for family, settings in (("lfm2", _LFM2), ("gpt2", {})):
        expected = step(make_model(family, **settings).eval(), unpacked(batch))
        for given in ({}, {"labels": batch["input_ids"]}):
            shard = hf.shard_batch({"input_ids": batch["input_ids"], **given}, mask=mask)
            _matches(_enabled(family, **settings), shard, expected)


def _trees():
    ids, tree = tokens(1, 12), masks.tree([5, 3, 4], [-1, 0, 0])
    path = [*range(5), *range(8, 12)]
    for family, settings in (("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 12})):
        expected = make_model(family, **settings).eval()(ids[:, path]).logits
        for given in ({}, {"position_ids": tree.position_ids[None]}):
            found = _logits(_enabled(family, **settings), {"input_ids": ids, **given}, mask=tree)
            assert_same({0: found[:, path]}, {0: expected})
    shard = hf.shard_batch({"input_ids": ids, "labels": ids}, mask=tree)
    unlabelled = shard["ring"].unshard(shard["shift_labels"])[0] == -100
    assert unlabelled.nonzero().flatten().tolist() == [7, 11]

    torch.compiler.reset()
    with pytest.raises(Exception, match="Leave out fullgraph"):
        torch.compile(_enabled(), backend="eager", fullgraph=True)(**shard)
    compiled = torch.compile(_enabled(), backend="eager")
    torch.testing.assert_close(compiled(**shard).loss, _enabled()(**shard).loss)

    copies = {"input_ids": torch.cat([ids[:, :8], ids[:, path]], 1), "cu_seq_lens_q": [0, 8, 17]}
    for family, settings in (("mistral", {}), ("lfm2", _LFM2)):
        model = _enabled(family, **settings)
        with pytest.raises(ValueError, match=r"mask branches.*own copy"):
            model(**shard)
        expected = make_model(family, **settings)(ids[:, path]).logits
        assert_same({0: _logits(model, copies)[:, 8:]}, {0: expected}, 3e-5)

    index = torch.arange(12)
    own = masks.intervals(torch.where(index < 8, 0, 8), index + 1) | masks.first(5)
    with pytest.raises(ValueError, match="Pass position_ids"):
        hf.shard_batch({"input_ids": ids}, mask=own & masks.causal())
    batch = {"input_ids": ids, "position_ids": tree.position_ids}
    found = _logits(_enabled(), batch, mask=own & masks.causal())
    assert_same({0: found[:, path]}, {0: make_model()(ids[:, path]).logits})


def _masks_that_see_ahead():
    def check(model, mask):
        additive = torch.where(mask.dense(23), 0, -torch.inf).expand(2, 1, -1, -1)
        expected = make_model()(tokens(2, 23), attention_mask=additive).logits
        assert_same({0: _logits(model, plain(), mask=mask)}, {0: expected})

    model, prefix, ahead = _enabled(), masks.causal() | masks.first(5), masks.window(4, 2)
    check(model, prefix)
    with pytest.raises(ValueError, match=r"would narrow it.*mask \| masks.causal\(\)"):
        _logits(model, plain(), mask=ahead)
    check(model, ahead | masks.causal())
    check(model, ahead & masks.causal())
    torch.compiler.reset()
    check(torch.compile(model, backend="eager", fullgraph=True), prefix)
    for other in (_enabled("mistral"), _enabled("llama4_text", attention_chunk_size=6)):
        with pytest.raises(ValueError, match=r"would narrow it.*without windows"):
            _logits(other, plain(), mask=prefix)
        found = _logits(other, plain(), mask=prefix & masks.causal())
        assert_same({0: found}, {0: _logits(other, plain())})


# Right programs that look like slips.


def _a_whole_sequence_beside_a_live_ring():
    stock, model, shard = make_model(), _enabled(), hf.shard_batch(plain())
    loss = model(**shard).loss
    if dist.get_rank() == 0:
        for ids in (tokens(2, 23), tokens(2, 12), shard["input_ids"].clone()):
            assert_same({0: model(ids, labels=ids).loss}, {0: stock(ids, labels=ids).loss})
        options = {"max_new_tokens": 3, "do_sample": False}
        assert model.generate(tokens(1, 9), **options).equal(
            stock.generate(tokens(1, 9), **options)
        )
    loss.backward()
    found = _averaged({"loss": loss.detach(), **gradients(model)})
    assert_same(found, step(stock, plain()), 3e-5)


def _shards_that_were_copied_and_several_models():
    shard = hf.shard_batch(plain())
    moved = {name: x.clone() if torch.is_tensor(x) else x for name, x in shard.items()}
    for family in ("llama", "qwen3"):
        for each in (shard, moved, copy.deepcopy(shard)):
            _matches(_enabled(family), each, step(make_model(family), plain()))
    with torch.inference_mode():
        assert _enabled()(**hf.shard_batch(plain())).loss > 0


@pytest.mark.parametrize(
    "case",
    [
        _different_data,
        _different_weights,
        _dropped_ring,
        _cut_by_hand,
        _kept_logits,
        _changed_labels,
        _types_that_were_never_compared,
        _noise_in_a_model_that_is_compiled_whole,
        _the_loss_on_every_rank,
        _micro_batches_with_a_router_loss,
        _a_head_in_fp32_on_a_bf16_body,
        _gpt2_in_tiles,
        _documents_in_a_mask,
        _trees,
        _masks_that_see_ahead,
    ],
)
def test_a_slip_is_right_or_loud(ranks, case):
    ranks.run(2, case)


@pytest.mark.parametrize(
    "program", [_a_whole_sequence_beside_a_live_ring, _shards_that_were_copied_and_several_models]
)
def test_a_right_program_is_not_refused(ranks, program):
    ranks.run(2, program)


# Meshes.


def _rings_of_two_and_one():
    group, own = own_group([[0, 1], [2]]), dist.get_rank() // 2
    batches = [_answer_only(17), plain(6, seed=1)]

    def check(make, rings_loss, weights, batches=batches):
        """The gradients are those of the rings' losses, weighted as one process would."""
        alone, model = make().eval(), make().eval()
        hf.enable(model)
        expected = sum(w * alone(**x).loss for w, x in zip(weights, batches, strict=True))
        found = rings_loss(model, hf.shard_batch(batches[own], group))
        for loss in (expected, found):
            loss.backward()
        assert_same(mean_over_ranks(gradients(model)), gradients(alone), 1e-4)
        return found, expected

    def own_loss(model, shard):
        pickled = pickle.dumps(shard)
        shard.clear()
        gc.collect()
        return model(**pickle.loads(pickled)).loss

    def mean_log_prob(model, shard):
        return -hf.log_probs(model, shard).sum() / (6, 10)[own]

    torch.testing.assert_close(*check(make_model, own_loss, [6 / 16, 10 / 16]))
    torch.testing.assert_close(*check(_new_model, own_loss, [6 / 16, 10 / 16]))
    check(make_model, mean_log_prob, [1 / 2, 1 / 2])
    equally_labelled = [_answer_only(17), _answer_only(6)]
    experts = lambda: make_model("gpt_oss", **_ROUTER)  # noqa: E731
    torch.testing.assert_close(*check(experts, own_loss, [1 / 2, 1 / 2], equally_labelled))
    rows = [{"input_ids": tokens(n, 9), "labels": torch.arange(n) % 2} for n in (3, 1)]
    rewards = lambda: make_model(auto="SequenceClassification")  # noqa: E731
    torch.testing.assert_close(*check(rewards, own_loss, [3 / 4, 1 / 4], rows))

    # The rings need not have equally many micro-batches.
    model, parts = _enabled(), [[plain(seed=0), plain(seed=1)], [plain(seed=2)]]
    total = sum(model(**shard).loss for shard in hf.shard_batches(parts[own], group))
    total.backward()
    ids = torch.cat([batch["input_ids"] for part in parts for batch in part])
    expected = step(make_model(), {"input_ids": ids, "labels": ids})
    assert_same(mean_over_ranks({"loss": total.detach(), **gradients(model)}), expected, 3e-5)


def test_rings_of_different_sizes_give_one_processs_loss_and_gradients(ranks):
    ranks.run(3, _rings_of_two_and_one)


def _load(folder, **sizes):
    model = load_spread(folder, **sizes)
    hf.enable(model)
    return model


def _tensor_parallel(folder, family, experts):
    expected = step(transformers.AutoModelForCausalLM.from_pretrained(folder), plain())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "tp"))
    model = _load(folder, fsdp_size=2, tp_size=2, **experts)
    for group in (None, mesh["tp"]):
        with pytest.raises(ValueError, match=r"are in one ring.*fsdp_size=ring_size"):
            model(**hf.shard_batch(plain(), group))
    model = _load(folder, fsdp_size=2, tp_size=2, **experts)
    assert_same(step(model, hf.shard_batch(plain(), mesh["ring"])), expected, 1e-4)
    if experts:
        model = _load(folder, fsdp_size=4, ep_size=4)
        assert_same(step(model, hf.shard_batch(plain())), expected, 1e-4)


@pytest.mark.skipif(not HAS_TENSOR_PARALLELISM, reason="needs tensor parallelism beside FSDP")
@pytest.mark.parametrize(("family", "experts"), [("llama", {}), ("mixtral", {"ep_size": 2})])
def test_a_ring_along_transformers_tensor_parallelism_is_refused(ranks, tmp_path, family, experts):
    make_model(family, num_local_experts=4).save_pretrained(tmp_path)
    ranks.run(4, as_under_torchrun, _tensor_parallel, tmp_path, family, experts)


def _pytorchs_tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "tp"))
    model = _enabled()
    expected = model(**plain()).loss.detach()
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
    with pytest.raises(ValueError, match=r"are in one ring.*mesh\['ring'\]"):
        model(**hf.shard_batch(plain()))
    torch.testing.assert_close(model(**hf.shard_batch(plain(), mesh["ring"])).loss, expected)


def test_a_ring_along_pytorchs_tensor_parallelism_is_refused(ranks):
    ranks.run(4, _pytorchs_tensor_parallel)


def _checks_in_a_step():
    model, ranks = _enabled(), Ring(0).group
    model(**hf.shard_batch(plain())).loss.backward()
    before = ranks.checks
    model(**hf.shard_batch(plain())).loss.backward()
    return ranks.checks - before


def test_the_comparisons_add_no_round_trip(ranks):
    """`shard_batch` makes two checks, and each of two layers one in each direction."""
    assert ranks.run(2, _checks_in_a_step) == [6, 6]


def _warm_steps_on_a_gpu():
    model = make_model(head_dim=64).to("cuda", torch.bfloat16)
    hf.enable(model)
    shard = hf.shard_batch({name: x.cuda() for name, x in _answer_only(256).items()})
    for _ in range(2):
        model(**shard).loss.backward()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loss = model(**shard).loss
            loss.backward()
            loss.item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # transformers itself waits for the GPU when it looks for packed documents.
    places = [x.filename for x in seen if "called a synchronizing" in str(x.message)]
    assert [x for x in places if "transformers" not in x] == [__file__]
    assert len(set(shard["ring"].gather(loss.item()))) == 1

    model.lm_head.weight.data *= 1 + dist.get_rank()
    with pytest.raises(ValueError, match="disagree on the weights"):  # noqa: PT012
        for _ in range(10):
            model(**shard).loss.item()

    hf.enable(model := _new_model().to("cuda", torch.bfloat16))
    assert model(**shard).loss > 0


@pytest.mark.gpu
def test_a_warm_step_is_checked_without_a_synchronisation(nccl_ranks):
    nccl_ranks.run(2, _warm_steps_on_a_gpu)
