"""transformers' tensor parallelism beside rings, against one process."""

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import accelerate
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader

from gradients import assert_same, gradients
from ring_attention import hf
from tiny_models import (
    HAS_TENSOR_PARALLELISM,
    as_under_torchrun,
    load_spread,
    make_model,
    step,
    tensor_parallelism_on_the_cpu,
)
from trainer_runs import SAMPLES, collate, make_trainer, outcome

pytestmark = pytest.mark.skipif(
    not HAS_TENSOR_PARALLELISM, reason="needs tensor parallelism beside FSDP"
)
SETTINGS = {"save_only_model": True, "include_num_input_tokens_seen": "non_padding"}
SETTINGS |= {"max_grad_norm": 3}


def _trained(trainer):
    found = outcome(trainer)
    return found | {"tokens": torch.tensor(float(trainer.state.num_input_tokens_seen))}


class _Reshard(transformers.TrainerCallback):
    """An evaluation leaves gathered copies of a tied weight, which would count as two weights."""

    def on_evaluate(self, args, state, control, model, **_):
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()


def _on_a_mesh(folder, ring_size, **options):
    model = load_spread(folder / "model", torch.float64, fsdp_size=2, tp_size=2)
    with tensor_parallelism_on_the_cpu():
        options |= {"settings": SETTINGS, "model": model, "ring_size": ring_size}
        trainer = make_trainer(hf.RingTrainer, folder / "ring", 2 * ring_size, **options)
    assert trainer.get_total_train_batch_size(trainer.args) == 8
    trainer.add_callback(_Reshard())
    return _trained(trainer)


@pytest.mark.parametrize(("ring_size", "tied"), [(2, False), (2, True), (1, False)])
def test_a_trainer_matches_one_process(ranks, tmp_path, ring_size, tied):
    model = make_model(tie_word_embeddings=tied, vocab_size=52)
    model.save_pretrained(tmp_path / "model")
    one = make_trainer(transformers.Trainer, tmp_path / "one", 4, settings=SETTINGS, model=model)
    expected = _trained(one)
    for found in ranks.run(4, as_under_torchrun, _on_a_mesh, tmp_path, ring_size):
        assert_same(found, expected)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ring/checkpoint-4")
    assert_same(saved.state_dict(), model.state_dict())


def _in_a_loop(folder):
    model = load_spread(folder, fsdp_size=2, tp_size=2)
    config = accelerate.ParallelismConfig(dp_shard_size=2, tp_size=2)
    with tensor_parallelism_on_the_cpu():
        accelerator = hf.RingAccelerator(cpu=True, parallelism_config=config)
    hf.enable(model)
    samples = [{"input_ids": sample["input_ids"]} for sample in SAMPLES[:4]]
    for batch in accelerator.prepare_data_loader(DataLoader(samples, 4, collate_fn=collate)):
        loss = hf.loss(model, accelerator.shard_batch(batch))
        accelerator.backward(loss)
    expected = step(make_model(), collate(samples))
    assert_same({"loss": accelerator.gather(loss)[0], **gradients(model)}, expected, 1e-4)


def test_an_accelerator_matches_one_process(ranks, tmp_path):
    make_model().save_pretrained(tmp_path)
    ranks.run(4, as_under_torchrun, _in_a_loop, tmp_path)


def _refusals(folder):
    for sizes, ring_size, message in (
        ({"fsdp_size": 2, "tp_size": 2}, 4, "number of tensor-parallel groups, 2"),
        ({"fsdp_size": 2, "tp_size": 2, "enable_sequence_parallel": True}, 2, "enable_sequence"),
        ({"pp_size": 4}, 2, "pipeline parallelism"),
    ):
        model = load_spread(folder, **sizes)
        options = {"settings": SETTINGS, "model": model, "ring_size": ring_size}
        with tensor_parallelism_on_the_cpu(), pytest.raises(ValueError, match=message):
            make_trainer(hf.RingTrainer, folder, 2, **options)


def test_other_meshes_are_refused_by_name(ranks, tmp_path):
    make_model(num_hidden_layers=4).save_pretrained(tmp_path)
    ranks.run(4, as_under_torchrun, _refusals, tmp_path)


def _batch():
    return collate([{"input_ids": sample["input_ids"]} for sample in SAMPLES[:4]])


def _two_steps(model, shard=dict):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5, foreach=False), []
    for _ in range(2):
        losses.append(model(**shard(_batch())).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def _tied_under_fsdp(folder):
    hf.enable(model := load_spread(folder / "uneven", fsdp_size=4))
    with pytest.raises(ValueError, match=r"50 rows.*pad_to_multiple_of=4"):
        _two_steps(model, hf.shard_batch)
    with torch.no_grad():  # No weight changes, so none goes stale.
        assert model(**hf.shard_batch(_batch())).loss > 0
    hf.enable(model := load_spread(folder / "padded", fsdp_size=4))
    return _two_steps(model, hf.shard_batch)


def test_tied_embeddings_that_fsdp_would_leave_stale_are_refused_until_they_are_padded(
    ranks, tmp_path
):
    model = make_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "uneven")
    model.resize_token_embeddings(pad_to_multiple_of=4)
    model.save_pretrained(tmp_path / "padded")
    expected = _two_steps(model)
    for found in ranks.run(4, as_under_torchrun, _tied_under_fsdp, tmp_path):
        assert found == pytest.approx(expected, rel=1e-5)
