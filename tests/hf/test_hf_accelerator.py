"""`hf.RingAccelerator` against accelerate's own `Accelerator` in one process."""

import itertools
import multiprocessing
import os
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import accelerate
from accelerate.utils import DataLoaderConfiguration
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from gradients import assert_same, weights
from ring_attention import hf
from tiny_models import as_under_torchrun, fsdp_on_the_cpu, make_model, plain, tokens

# In batches of four they make five, and the last has one sample, which leaves a second ring none.
SAMPLES = [tokens(1, 5 + 7 * i % 11, seed=i)[0] for i in range(17)]


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def _collate(samples):
    ids = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def _accelerator(**options):
    """One with rings of two on the pool's ranks, and otherwise the stock one."""
    if dist.is_initialized():
        return hf.RingAccelerator(cpu=True, ring_size=2, **options)
    return accelerate.Accelerator(cpu=True, **options)


@contextmanager
def _fresh_state():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        yield
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class _Script:
    """What a user writes for accelerate. `shard` and the call of `enable` are all that differ."""

    def __init__(self, streamed=False, **options):
        self.accelerator = accelerator = _accelerator(gradient_accumulation_steps=2, **options)
        self.on_rings = isinstance(accelerator, hf.RingAccelerator)
        self.shard = accelerator.shard_batch if self.on_rings else dict
        model = make_model().double()
        if self.on_rings:
            hf.enable(model)
        self.start, self.batch_size = weights(model), 4 // accelerator.num_processes
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.LinearLR(
            optimizer, 1, 0, 8 * accelerator.num_processes
        )
        data = _Stream(SAMPLES) if streamed else SAMPLES
        loader = DataLoader(data, self.batch_size, not streamed, collate_fn=_collate)
        prepared = accelerator.prepare(model, optimizer, scheduler, loader)
        self.model, self.optimizer, self.scheduler, self.loader = prepared
        self.logged = []

    def micro_step(self, loss_of):
        with self.accelerator.accumulate(self.model):
            loss = loss_of()
            self.accelerator.backward(loss)
            if self.accelerator.sync_gradients:
                self.logged.append(
                    float(self.accelerator.clip_grad_norm_(self.model.parameters(), 2))
                )
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return float(loss.detach())

    def train(self, batches):
        for batch in batches:
            loss = self.micro_step(lambda batch=batch: self.model(**self.shard(batch)).loss)
            self.logged.append(loss)

    def train_by_steps(self):
        """All labels of a step weigh the same, for which one process scales its losses by hand."""
        batches = iter(self.loader)
        while step := list(itertools.islice(batches, 2)):
            if self.on_rings:
                for shard in hf.shard_batches(step, self.accelerator.rings.group):
                    self.micro_step(lambda shard=shard: self.model(**shard).loss)
                continue
            count = sum((batch["labels"][:, 1:] != -100).sum() for batch in step)
            for batch in step:
                self.model(**batch, num_items_in_batch=count).loss.backward()
            self.logged.append(float(self.accelerator.clip_grad_norm_(self.model.parameters(), 2)))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def outcome(self):
        losses, scores = [], []
        for batch in self.accelerator.prepare(
            DataLoader(SAMPLES, self.batch_size, collate_fn=_collate)
        ):
            outputs = self.model(**(shard := self.shard(batch)))
            logits = shard["ring"].unshard(outputs.logits) if self.on_rings else outputs.logits
            score = (logits.logsumexp(-1) * batch["attention_mask"]).sum(1)
            scores.append(self.accelerator.gather_for_metrics(score))
            losses.append(self.accelerator.gather_for_metrics(outputs.loss.repeat(self.batch_size)))
        found = {"scores": torch.cat(scores), "losses": torch.cat(losses)}
        found["logged"] = torch.tensor(self.logged)
        found["rate"] = torch.tensor(self.scheduler.get_last_lr())
        ends = weights(self.accelerator.unwrap_model(self.model))
        return found | {name: x - self.start[name] for name, x in ends.items()}


def _by_batches(streamed):
    script = _Script(streamed)
    if dist.is_initialized() and dist.get_rank():
        torch.manual_seed(dist.get_rank())  # Rank 0's seed decides the order.
    for _ in range(2):
        script.train(script.loader)
    return script.outcome()


def _by_steps(streamed):
    script = _Script(streamed)
    for _ in range(2):
        script.train_by_steps()
    return script.outcome()


@pytest.mark.parametrize("run", [_by_batches, _by_steps])
@pytest.mark.parametrize(("world", "streamed"), [(2, False), (4, False), (4, True)])
def test_matches_one_process(ranks, run, world, streamed):
    with _fresh_state():
        expected = run(streamed)
    assert len(expected["scores"]) == len(expected["losses"]) == len(SAMPLES)
    for found in ranks.run(world, as_under_torchrun, run, streamed):
        assert_same(found, expected)


def _labels_in_rebuilt_batches(batch_size):
    """A data set's tuples have no place for an entry. Without batches, its own tensors arrive."""
    accelerator = hf.RingAccelerator(cpu=True, ring_size=1)
    data = [(tokens(1, 6, seed=i)[0 if batch_size else slice(None)],) for i in range(3)]
    loader = accelerator.prepare(DataLoader(data, batch_size))
    counts = []
    for cut in (lambda ids: ids, lambda ids: ids[:, 1:]):
        shards = [accelerator.shard_batch({"input_ids": cut(ids)}) for (ids,) in loader]
        counts += [int((shard["shift_labels"] != -100).sum()) for shard in shards]
    return counts, any(vars(ids) for (ids,) in data)


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_filler_has_no_weight_in_a_batch_that_is_built_from_it(ranks, batch_size):
    found = ranks.run(2, as_under_torchrun, _labels_in_rebuilt_batches, batch_size)
    assert found == [([5, 5, 4, 4], False), ([5, 0, 4, 0], False)]


def _resumed(folder, **options):
    options["dataloader_config"] = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=5)
    first = _Script(**options)
    first.train(itertools.islice(first.loader, 2))
    first.accelerator.save_state(folder)
    first.accelerator.wait_for_everyone()
    second = _Script(**options)
    second.accelerator.load_state(folder)
    second.train(accelerate.skip_first_batches(second.loader, 2))
    assert isinstance(second.model, FSDPModule) == ("fsdp_plugin" in options)
    return second.outcome()


def _resumed_with_fsdp(folder):
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )
    with fsdp_on_the_cpu():
        return _resumed(folder, fsdp_plugin=plugin)


@pytest.mark.parametrize(
    ("run", "world"), [(_resumed, 4), (_resumed_with_fsdp, 2), (_resumed_with_fsdp, 4)]
)
def test_resumes_within_an_epoch_as_one_process(ranks, tmp_path, run, world):
    with _fresh_state():
        expected = _resumed(tmp_path / "one")
    for found in ranks.run(world, as_under_torchrun, run, tmp_path / "rings"):
        assert_same(found, expected)


def _seen_around_a_restart(folder, epoch, has_generator):
    """As in transformers' examples without `Trainer`, whose loaders have `shuffle=True`."""

    def start():
        torch.manual_seed(0)
        accelerator, generator = _accelerator(), torch.Generator() if has_generator else None
        return accelerator, accelerator.prepare(DataLoader(range(17), 2, True, generator=generator))

    accelerator, loader = start()
    for _ in range(epoch):
        list(loader)
    whole = []
    for batch in loader:
        whole.append(batch.tolist())
        torch.rand(1)  # As dropout does.
        if len(whole) == 2:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    accelerator, loader = start()
    accelerator.load_state(folder)
    assert [x.tolist() for x in accelerator.skip_first_batches(loader, 2)] == whole[2:]
    assert [x.tolist() for x in loader] != whole


@pytest.mark.parametrize(("epoch", "has_generator"), [(0, False), (1, False), (1, True)])
def test_a_resumed_epoch_has_the_samples_that_were_left(ranks, tmp_path, epoch, has_generator):
    ranks.run(2, as_under_torchrun, _seen_around_a_restart, tmp_path, epoch, has_generator)


def _counted():
    accelerator = _accelerator()
    ring, rank = accelerator.process_index, dist.get_rank()
    assert (ring, accelerator.num_processes) == (rank // 2, 2)
    assert (accelerator.is_main_process, accelerator.is_last_process) == (rank == 0, rank == 3)
    gathered = accelerator.gather({"rows": torch.full((ring + 1,), ring), "one": torch.tensor(7)})
    assert {name: x.tolist() for name, x in gathered.items()} == {"rows": [0, 1, 1], "one": [7, 7]}
    assert accelerator.gather_for_metrics([f"ring {ring}"]) == ["ring 0", "ring 1"]
    reduced = [accelerator.reduce(torch.tensor(ring + 2.0), how) for how in ("sum", "mean", "max")]
    assert reduced == [5, 2.5, 3]
    with accelerator.split_between_processes([0, 1, 2]) as part:
        assert part == [[0, 1], [2]][ring]
    with accelerator.counting_ranks():
        assert accelerator.gather_for_metrics(torch.tensor([rank])).tolist() == [0, 1, 2, 3]
        assert (accelerator.process_index, accelerator.num_processes) == (rank, 4)
    if rank == 3:
        accelerator.set_trigger()
    assert accelerator.check_trigger()

    for call in (accelerator.gather, accelerator.gather_for_metrics, accelerator.reduce):
        with pytest.raises(ValueError, match=r"gather or reduce.*counting_ranks"):
            call(torch.tensor([float(rank == 3)]))
    for large in (torch.arange(10**6) + rank, torch.zeros(1 + rank, 2)):
        with pytest.raises(ValueError, match="gather or reduce"):
            accelerator.gather({"large": large})
    with pytest.raises(ValueError, match="pad_across_processes"):
        accelerator.gather(torch.zeros(1, ring + 1))


def test_counts_and_gathers_by_ring(ranks):
    ranks.run(4, as_under_torchrun, _counted)


def _randomly_collate(samples):
    return torch.tensor(samples) + torch.rand(len(samples)) / 2


def _dealt():
    accelerator, data = _accelerator(), list(range(9))
    torch.manual_seed(dist.get_rank())

    def seen(loader):
        loader = accelerator.prepare(loader)
        found = [accelerator.gather_for_metrics(torch.as_tensor(x)).tolist() for x in loader]
        assert isinstance(loader.dataset, _Stream) or len(loader) == len(found)
        return [[int(x) for x in batch] for batch in found]

    in_order = [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    for source in (data, _Stream(data)):
        assert seen(DataLoader(source, 2, collate_fn=_randomly_collate)) == in_order
        assert seen(DataLoader(source, 2, drop_last=True)) == in_order[:2]
        assert seen(DataLoader(source, None)) == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
        skipped = accelerator.skip_first_batches(accelerator.prepare(DataLoader(source, 2)), 1)
        assert seen(DataLoader(source, 2))[1:] == [
            accelerator.gather_for_metrics(x).tolist() for x in skipped
        ]
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):  # For workers.
        assert seen(DataLoader(data, 2, num_workers=1, multiprocessing_context="fork")) == in_order
    assert seen(DataLoader(data, batch_sampler=[[0], [1, 2, 3], [4, 5]])) == [[0, 1, 2, 3], [4, 5]]
    generator = torch.Generator().manual_seed(dist.get_rank())
    shuffled = BatchSampler(RandomSampler(data, generator=generator), 2, False)
    assert sorted(itertools.chain(*seen(DataLoader(data, batch_sampler=shuffled)))) == data

    collator = accelerator.prepare(DataLoader(data, 2)).collate_fn  # As a spawned worker gets it.
    assert pickle.loads(pickle.dumps(collator))([4, 5]).batch.tolist() == [4, 5]
    longer = _Stream(data[: 8 if dist.get_rank() else 4])
    for split in (DataLoader(data, sampler=DistributedSampler(data)), DataLoader(longer, 2)):
        with pytest.raises(ValueError, match="Give every rank the whole dataset"):
            list(accelerator.prepare(split))


def test_any_loader_gives_each_sample_once_and_a_split_one_is_refused(ranks):
    ranks.run(4, as_under_torchrun, _dealt)


class _SometimesChanged:
    """As with a rare augmentation, which only rank 1 happens to meet at the start."""

    def __init__(self):
        self.draws = itertools.count()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + 10 * (next(self.draws) == 3 and dist.get_rank() == 1)


def _by_first_samples():
    accelerator = _accelerator()
    batches = accelerator.prepare(DataLoader(_SometimesChanged(), 2))
    assert [x.tolist() for x in batches] == [[0, 1], [2, 3]]
    for split in (range(dist.get_rank(), 8, 2), range(3 + dist.get_rank())):
        with pytest.raises(ValueError, match="Give every rank the whole dataset"):
            list(accelerator.prepare(DataLoader(split, 4)))


def test_a_dataset_that_is_sometimes_random_is_not_taken_for_a_split_one(ranks):
    ranks.run(2, as_under_torchrun, _by_first_samples)


def _one_cycle():
    accelerator = _accelerator()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    inner = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=5)
    optimizer, scheduler = accelerator.prepare(optimizer, inner)
    epochs = []
    for _ in range(3):
        optimizer.step()
        accelerator.prepare(scheduler).step()
        epochs.append(inner.last_epoch)
    return epochs


def test_a_scheduler_steps_for_each_ring_up_to_its_end(ranks):
    assert ranks.run(4, as_under_torchrun, _one_cycle) == [[2, 4, 5]] * 4


def _with_a_stock_accelerator():
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    inner = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer, scheduler = accelerator.prepare(optimizer, inner)
    assert len(accelerator.gather_for_metrics(torch.ones(4))) == 8  # No ring has been used yet.

    hf.shard_batch(plain())
    with pytest.raises(ValueError, match=r"would divide them.*hf.RingAccelerator"):
        hf.shard_batches([plain(), plain()])
    with pytest.raises(ValueError, match=r"scheduler once for each rank.*hf.RingAccelerator"):
        scheduler.step()
    with pytest.raises(ValueError, match=r"each sample once for each rank.*hf.RingAccelerator"):
        accelerator.gather_for_metrics(torch.ones(4))
    assert accelerator.gather_for_metrics(torch.tensor(3)).tolist() == [3, 3]
    for batch in accelerator.prepare(DataLoader(range(4), 2)):  # Its ranks share no batch.
        assert accelerator.gather_for_metrics(batch).tolist() == [0, 1, 2, 3]


def test_a_stock_accelerator_raises_where_it_would_be_wrong(ranks):
    ranks.run(2, as_under_torchrun, _with_a_stock_accelerator)


def _unknown_to_accelerate():
    with _fresh_state(), pytest.raises(ValueError, match="2 ranks, but accelerate counts 1"):
        hf.RingAccelerator(cpu=True)


def test_ranks_that_accelerate_does_not_count_are_refused(ranks):
    ranks.run(2, _unknown_to_accelerate)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
    ],
)
def test_ranks_that_would_train_apart_are_refused(variables):
    refusal = pytest.raises(ValueError, match=r"started 2 ranks, but they have not met.*launch")
    with _fresh_state(), mock.patch.dict(os.environ, variables), refusal:
        hf.RingAccelerator()


def _on_gpus():
    accelerator, rank = hf.RingAccelerator(), dist.get_rank()
    batches = accelerator.prepare(DataLoader(range(5), 2, shuffle=True, pin_memory=True))
    gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in batches])
    assert gathered.is_cuda
    assert sorted(gathered.tolist()) == [0, 1, 2, 3, 4]
    torch.cuda._sleep(10**9)  # The check must wait for a value that the GPU has yet to compute.
    with pytest.raises(ValueError, match="gather or reduce"):
        accelerator.gather(gathered + rank)
    rings = hf.RingAccelerator(ring_size=1)
    assert rings.gather(torch.full((rank + 1,), rank)).tolist() == [0, 1, 1]
    assert rings.gather_object([rank]) == [0, 1]
    assert rings.reduce(gathered.sum()) == 20


@pytest.mark.gpu
def test_deals_and_gathers_on_two_nccl_ranks(nccl_ranks):
    nccl_ranks.run(2, as_under_torchrun, _on_gpus)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ring_size": 2}, "ring_size is 2"),
        ({"ring_options": {"headsplit": 2}}, r"has \['headsplit'\]"),
        ({"dataloader_config": DataLoaderConfiguration(split_batches=True)}, "split_batches"),
        ({"dataloader_config": DataLoaderConfiguration(dispatch_batches=True)}, "dispatch_batches"),
    ],
)
def test_refuses_what_it_cannot_honour(options, message):
    with _fresh_state(), pytest.raises(ValueError, match=message):
        hf.RingAccelerator(cpu=True, **options)
