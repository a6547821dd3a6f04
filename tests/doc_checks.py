"""What the docs' examples must compute. `test_docs.py` calls each check on every rank.

A check gets `run`, which runs the example and returns its variables. The keywords of `run` stand
for what a reader brings: tensors, a model or a data set. Examples import what they use themselves.
"""

import os
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

from gradients import assert_same, gradients, mean_over_ranks, weights
from oracle import dense, draw, error
from ring_attention import Ring, nn

RANKS, SEQ_LEN = 2, 24


class Names(dict):
    """An example's variables. `outs` has every value that it assigned to `out`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.outs = []

    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        if name == "out":
            self.outs.append(value)

    def assert_computed(self, expected):
        errors = [error(out, expected) for out in self.outs if out.shape == expected.shape]
        assert any(value < 1e-5 for value in errors), errors


def _exact(q, k, v, **options):
    out, _ = dense(q.double(), k.double(), v.double(), **options)
    return out


def _key_mask(length):
    return torch.arange(length) % torch.tensor([[3], [5]]) != 1


def _readme(run):
    names = run()
    exact = _exact(names["q"], names["k"], names["v"], causal=True)
    assert names["ring"].size == RANKS
    assert error(names["whole"], exact) < 1e-5
    names.assert_computed(names["ring"].shard(exact))


def _ring(run):
    whole, boundaries = draw(n=SEQ_LEN), [0, 7, SEQ_LEN]
    ring = Ring(SEQ_LEN, cu_seqlens=boundaries)
    q, k, v = map(ring.shard, whole)
    tokens = torch.randint(50, (2, SEQ_LEN))
    names = run(q=q, k=k, v=v, tokens=tokens, seq_len=SEQ_LEN, boundaries=boundaries)
    names.assert_computed(ring.shard(_exact(*whole, causal=True, cu_seqlens=boundaries)))


def _flash_attention(run):
    tensors, mask = draw(n=SEQ_LEN), _key_mask(SEQ_LEN)
    q, k, v = (x.transpose(1, 2) for x in tensors)
    names = run(q=q, k=k, v=v, mask=mask, ring=Ring(RANKS * SEQ_LEN))
    for options in ({}, {"scale": 0.1, "key_mask": mask}):
        names.assert_computed(_exact(*tensors, causal=True, **options).transpose(1, 2))


def _scaled_dot_product_attention(run):
    whole, mask, ring = draw(n=SEQ_LEN), _key_mask(SEQ_LEN), Ring(SEQ_LEN)
    q, k, v = (ring.shard(x).transpose(1, 2) for x in whole)
    names = run(q=q, k=k, v=v, keep=ring.shard(mask), ring=ring)
    names.assert_computed(ring.shard(_exact(*whole, causal=True, key_mask=mask)).transpose(1, 2))


def _decoding(run):
    length = 5000  # The example's window hides the first keys.
    (q, k, v), ring = draw(n=1, m=length), Ring(length)
    new = torch.tensor([length - 1])
    names = run(q=q, k=ring.shard(k), v=ring.shard(v), new=new, held=ring.positions)
    names.assert_computed(_exact(q, k, v))
    names.assert_computed(_exact(q, k, v, window=(4096, 0)))


def _own_model(run):
    names = run()
    model, ids = names["model"].module, names["ids"]
    alone = names["Model"]()
    alone.load_state_dict(model.state_dict())
    names["attention"] = lambda q, k, v, causal, ring: _exact(q, k, v, causal=causal).float()
    logits = alone(ids, SimpleNamespace(positions=torch.arange(ids.shape[1])))
    F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    assert_same(gradients(model), gradients(alone))


def _ready_made_layers(run):
    names = run()
    torch.manual_seed(0)
    alone = nn.Decoder(256, dim=128, layers=2, heads=2)
    optimizer, random = torch.optim.AdamW(alone.parameters()), torch.Generator().manual_seed(0)
    for _ in range(3):
        tokens = torch.randint(256, (1, 1000), generator=random)
        logits = alone(tokens)
        F.cross_entropy(logits[0, :-1], tokens[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    # Adam magnifies the rounding of small gradients.
    assert error(names["logits"], names["ring"].shard(logits)) < 1e-4


def _hugging_face(run):
    from tiny_models import make_model, padded, plain, step

    model, batches = make_model(), [plain(), padded()]
    run(model=model, loader=batches)
    first, second = (step(make_model(), batch) for batch in batches)
    assert_same(gradients(model), {n: first[n] + second[n] for n in first if n != "loss"})


def _samples(count):
    """A data set, and the loss and gradients of the tiny model on all of it, in one process."""
    from tiny_models import make_model, step, tokens

    ids = tokens(count, SEQ_LEN)
    expected = step(make_model(), {"input_ids": ids, "labels": ids})
    return [{"input_ids": row} for row in ids], expected.pop("loss"), expected


def _accumulation(run):
    from ring_attention import hf
    from tiny_models import make_model

    model, (dataset, _, expected) = make_model(), _samples(3)
    hf.enable(model)
    run(
        model=torch.nn.parallel.DistributedDataParallel(model),
        optimizer=torch.optim.SGD(model.parameters()),
        ring_size=RANKS,
        dataset=dataset,
        collate=torch.utils.data.default_collate,
        accumulation=len(dataset),
    )
    assert_same(gradients(model), expected)


def _accelerate(run):
    from tiny_models import make_model

    model, (dataset, _, expected) = make_model(), _samples(4)
    start, optimizer = weights(model), torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = torch.utils.data.DataLoader(dataset, batch_size=2)
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="1"):
        run(model=model, optimizer=optimizer, loader=loader, scheduler=scheduler)
    assert_same({name: start[name] - x for name, x in weights(model).items()}, expected, 1e-4)
    assert scheduler.get_last_lr() == [0.5]


def _trainer(run):
    from transformers import TrainingArguments, default_data_collator

    from tiny_models import make_model

    data, loss, _ = _samples(4)
    args = TrainingArguments(
        max_steps=1, per_device_train_batch_size=len(data), use_cpu=True, save_strategy="no"
    )
    names = run(model=make_model(), args=args, data=data, collate=default_data_collator)
    assert abs(names["trainer"].state.log_history[-1]["train_loss"] / loss - 1) < 1e-5


@mock.patch.dict(os.environ, CI="1")  # TRL then sends no telemetry.
def _trl(run):
    from datasets import Dataset
    from trl import SFTConfig

    from tiny_models import make_model, make_tokenizer

    rows, loss, _ = _samples(4)
    data = Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows])
    args = SFTConfig(
        max_steps=1, per_device_train_batch_size=4, use_cpu=True, bf16=False, save_strategy="no"
    )
    names = run(model=make_model(), args=args, data=data, tokenizer=make_tokenizer())
    assert abs(names["trainer"].state.log_history[-1]["train_loss"] / loss - 1) < 1e-5


def _one_step(run, **given):
    """The example gets `settings` for one step of SGD on all its data, which is checked."""
    from tiny_models import make_model

    rows, loss, expected = _samples(4)
    settings = {"max_steps": 1, "per_device_train_batch_size": len(rows), "max_grad_norm": 0}
    settings |= {"optim": "sgd", "learning_rate": 1, "logging_steps": 1, **given.pop("settings")}
    start, data = weights(make_model()), [row | {"labels": row["input_ids"]} for row in rows]
    trainer = run(settings=settings, data=data, **given)["trainer"]
    assert abs(trainer.state.log_history[0]["loss"] / loss - 1) < 1e-5
    assert_same({n: start[n] - x for n, x in weights(trainer.model).items()}, expected, 1e-4)


@mock.patch.dict(os.environ, TORCHELASTIC_MAX_RESTARTS="3")
def _restarts(run):
    from tiny_models import make_model

    for _ in range(2):  # The second time, the weights come from the checkpoint.
        _one_step(run, model=make_model(), settings={"use_cpu": True})


def _deepspeed(run):
    from tiny_models import make_model
    from trainer_runs import forget_deepspeed

    forget_deepspeed()
    _one_step(run, model=make_model(), settings={})


def _tensor_parallelism(run):
    from tiny_models import make_model, tensor_parallelism_on_the_cpu

    make_model().save_pretrained("model")
    torch.distributed.barrier()
    with tensor_parallelism_on_the_cpu():
        _one_step(run, name="model", settings={"use_cpu": True})


def _lightning(run):
    from tiny_models import as_lightning_finds_torchrun, make_model

    model, (dataset, _, expected) = make_model(), _samples(2)
    start = weights(model)
    with as_lightning_finds_torchrun():
        run(model=model, dataset=dataset, collate=torch.utils.data.default_collate)
    assert_same({n: (start[n] - x) / 0.1 for n, x in weights(model).items()}, expected, 1e-4)


def _perplexity(run):
    from tiny_models import make_model, tokens

    ids = tokens(1, SEQ_LEN)
    found = run(model=make_model(), input_ids=ids)["perplexity"]
    assert error(found, make_model()(ids, labels=ids).loss.exp()) < 1e-5


@mock.patch.dict(os.environ, CI="1")
def _trl_step(run, loss_of, settings, **given):
    """The example's one step must follow the gradient of `loss_of(model)` in one process."""
    from tiny_models import make_model, make_tokenizer

    settings |= {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    settings |= {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    model, alone = make_model(), make_model()
    run(model=model, tokenizer=make_tokenizer(), settings=settings, **given)
    loss_of(alone).backward()
    updates = {name: weights(alone)[name] - x for name, x in weights(model).items()}
    assert_same(updates, gradients(alone), 1e-4)


def _completions_log_prob(model, prompt, completion):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(completion), reduction="sum")


def _trl_preferences(run):
    from datasets import Dataset

    from tiny_models import make_model

    def expected(model):
        chosen, rejected = (_completions_log_prob(model, [5, 6, 7], x) for x in ([8, 9, 1], [4, 1]))
        margin = chosen - rejected
        return -F.logsigmoid(0.1 * (margin - margin.detach()))

    pairs = Dataset.from_list([{"prompt": "5 6 7 ", "chosen": "8 9 ", "rejected": "4 "}])
    _trl_step(run, expected, {}, reference=make_model(), pairs=pairs)


def _trl_grpo(run):
    from datasets import Dataset

    seen = []

    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return [float(ids[0]) for ids in completion_ids]

    def expected(model):
        sampled = [ids for part in Ring(0).gather(seen) for ids in part]
        assert len(sampled) == 8
        rewards = torch.tensor([float(ids[0]) for ids in sampled])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        scores = torch.stack([_completions_log_prob(model, [5, 6, 7], ids) for ids in sampled])
        return -(advantages * scores).sum() / sum(map(len, sampled))

    prompts = Dataset.from_list([{"prompt": "5 6 7"}])
    _trl_step(run, expected, {"max_completion_length": 4}, reward=reward, prompts=prompts)


def _checkpointed_layer(run, **given):
    layer, ring = nn.SelfAttention(16, 2), Ring(SEQ_LEN)
    x = ring.shard(torch.randn(2, SEQ_LEN, 16)).requires_grad_()
    names = run(layer=layer, x=x, ring=ring, **given)
    (found,) = torch.autograd.grad(names["out"].square().sum(), x)
    (expected,) = torch.autograd.grad(layer(x, ring=ring).square().sum(), x)
    assert error(found, expected) < 1e-5


def _checkpointing(run):
    from tiny_models import make_model

    _checkpointed_layer(run, model=(model := make_model()))
    assert model.is_gradient_checkpointing


def _one_batch(run):
    from tiny_models import make_model, padded, step

    run(model=(model := make_model()), batch=padded())
    expected = step(make_model(), padded())
    del expected["loss"]
    assert_same(mean_over_ranks(gradients(model)), expected)


def _generating(run):
    from tiny_models import make_model, tokens

    ids, mask = tokens(2, SEQ_LEN), torch.arange(SEQ_LEN) >= torch.tensor([[0], [5]])
    names = run(model=make_model(), input_ids=ids, attention_mask=mask.long())
    expected = make_model().generate(ids, attention_mask=mask.long(), max_new_tokens=8)
    assert torch.equal(names["sequences"], expected)


def _another_question(run):
    from tiny_models import make_model, tokens

    names = run(model=make_model(), input_ids=tokens(2, SEQ_LEN))
    expected = make_model().generate(names["text"], max_new_tokens=8)
    assert torch.equal(names["answer"].sequences, expected)


def _own_shards(run):
    def cut(x):  # Each of two documents in a zigzag of its own.
        chunks, rank = x.view(1, 2, 2 * RANKS, -1), torch.distributed.get_rank()
        return chunks[:, :, [rank, -1 - rank]].flatten(1)

    owners = run(cut=cut, seq_len=8)["owners"]
    assert owners.tolist() == [0, 1, 1, 0] * 2


def _ring_flash(run):
    whole, ring = draw(n=SEQ_LEN), Ring(SEQ_LEN, layout="zigzag")
    q, k, v = map(ring.shard, whole)
    run(q=q, k=k, v=v).assert_computed(ring.shard(_exact(*whole, window=(7, 0))))


# The keys are a page and a section. Any other example runs with nothing given.
CHECKS = {
    "README.md#attention-in-your-own-model": _readme,
    "ring.md": _ring,
    "migrating.md#flashattention": _flash_attention,
    "migrating.md#scaled_dot_product_attention": _scaled_dot_product_attention,
    "generating.md#decoding": _decoding,
    "long-context.md#your-own-model": _checkpointed_layer,
    "migrating.md#shards-that-look-alike": _own_shards,
    "migrating.md#from-ring-flash-attention": _ring_flash,
    "nn.md": _ready_made_layers,
    "training.md#your-own-model": _own_model,
}
# These examples need other ranks than `RANKS` of the usual pool: the pool's fixture, and how many.
POOLS = {
    "trainers.md#deepspeed": ("deepspeed_ranks", RANKS),
    "trainers.md#tensor-parallelism": ("ranks", 4),
}
CHECKS_WITH_TRANSFORMERS = {
    "README.md": _one_batch,
    "generating.md": _generating,
    "generating.md#a-second-turn-or-another-question": _another_question,
    "long-context.md#a-hugging-face-model": _one_batch,
    "training.md#hugging-face-models": _hugging_face,
    "training.md#the-loss": _accumulation,
    "trainers.md#accelerate": _accelerate,
    "trainers.md#ringtrainer": _trainer,
    "trainers.md#restarts": _restarts,
    "trainers.md#deepspeed": _deepspeed,
    "trainers.md#tensor-parallelism": _tensor_parallelism,
    "trainers.md#lightning": _lightning,
    "training.md#the-perplexity-of-a-long-document": _perplexity,
    "trainers.md#trl": _trl,
    "trainers.md#trls-preference-trainers": _trl_preferences,
    "trainers.md#trls-grpo-rloo-and-distillation": _trl_grpo,
    "training.md#activation-checkpointing": _checkpointing,
}
