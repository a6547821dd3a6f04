"""accelerate's loader, giving all ranks of a ring one batch and each ring another."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, SeedableRandomSampler, prepare_data_loader
from accelerate.utils import DataLoaderConfiguration, broadcast_object_list, send_to_device
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ring_attention.hf.accelerator.checksums import dataset_checksum
from ring_attention.hf.accelerator.dealing import Deal, Dealt, DealtBatchSampler, DealtCollator
from ring_attention.hf.accelerator.rings import Rings
from ring_attention.hf.batch import FILLER
from ring_attention.hf.media.entries import kept_on_host
from ring_attention.patching import wrap_function
from ring_attention.ring import Ring

_NAME = "a prepared loader's next batch"
_PIECE = 2**26  # The most numbers of pixels or sound in one broadcast.
_WHOLE_DATASET = (
    "The ranks disagree on their samples. A prepared loader deals them to the rings itself, so a "
    "dataset that is already split would lose some. Give every rank the whole dataset, in one "
    "order: leave out split_dataset_by_node, shard, distributed samplers and any seed that depends "
    "on the rank."
)
# What a loader keeps, besides its data set, its batches and its collator.
_KEPT = """
    num_workers pin_memory timeout worker_init_fn multiprocessing_context generator prefetch_factor
    persistent_workers
"""


class Share(NamedTuple):
    """How many samples of the current round of batches this ring has, and all rings together."""

    own: int
    total: int
    batch_size: int | None  # That of a full batch, if the loader has one.


class Delivery(NamedTuple):
    """How the collator's batches reach the loop."""

    rings: Rings
    device: torch.device | None
    non_blocking: bool
    checks: bool
    sampler: DealtBatchSampler | None  # A stream has none.
    dataset_checksum: int


def ring_loader(
    loader: DataLoader[Any],
    rings: Rings,
    config: DataLoaderConfiguration,
    *,
    device: torch.device | None,
    checks: bool,
    fills: bool,
) -> DataLoader[Any]:
    """`loader`, prepared as accelerate prepares it in one process, and dealt to the rings."""
    if loader.num_workers and not loader.in_order:
        raise ValueError("With in_order=False, ranks would get different batches. Leave it out.")
    dataset, is_batched = loader.dataset, loader.batch_sampler is not None
    deal = Deal(rings.number, rings.own, getattr(loader.batch_sampler, "batch_size", None), fills)
    options = {name: getattr(loader, name) for name in _KEPT.split()}
    if isinstance(dataset, IterableDataset):
        sampler, checksum = None, 0
        options |= {"batch_size": (deal.batch_size or 1) * deal.rings}
        options |= {"drop_last": loader.drop_last}
    else:
        batches = loader.batch_sampler if is_batched else BatchSampler(loader.sampler, 1, False)
        sampler = options["batch_sampler"] = DealtBatchSampler(batches, deal)
        checksum = dataset_checksum(dataset) if checks else 0
    delivery = Delivery(rings, device, config.non_blocking, checks, sampler, checksum)
    collator = DealtCollator(loader.collate_fn, deal, sampler is None, is_batched, delivery)
    # A subclass would not do: `skip_first_batches` builds a `DataLoaderShard` anew.
    wrap_function(DataLoaderShard, "__iter__", _iterate)
    return prepare_data_loader(
        DataLoader(dataset, collate_fn=collator, **options),
        num_processes=1,
        process_index=0,
        use_seedable_sampler=config.use_seedable_sampler,
        data_seed=config.data_seed,
    )


def share_of(loader: Any) -> Share | None:
    """That of the batch which `loader` gave last, if it is dealt to rings."""
    return getattr(loader, "ring_share", None)


def _iterate(stock: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    is_dealt = isinstance(loader.collate_fn, DealtCollator)
    return _deliver(loader, stock(loader)) if is_dealt else stock(loader)


def _deliver(loader: Any, batches: Iterator[Dealt]) -> Iterator[Any]:
    delivery: Delivery = loader.collate_fn.delivery
    with _first_ranks_random_state(loader, delivery.sampler):  # This is where samplers shuffle.
        dealt = next(batches, None)
    while dealt is not None:
        batch, own, checksum = dealt
        if (sampler := delivery.sampler) is not None:
            checksum = sampler.checksums.popleft() + delivery.dataset_checksum
            own = sampler.last_own if loader.end_of_dataloader else own
        total = _count_samples(own, checksum, delivery)
        loader.ring_share = Share(own, total, loader.collate_fn.deal.batch_size)
        batch = _first_ranks_batch(batch, delivery.rings)
        if not own and isinstance(batch, MutableMapping):
            batch[FILLER] = torch.tensor(True)
        if delivery.device is not None:
            on_host = list(_large_media(batch)) if delivery.rings.size > 1 else []
            batch = send_to_device(batch, delivery.device, delivery.non_blocking, on_host)
        yield batch
        dealt = next(batches, None)
    _count_samples(0, None, delivery)  # Another rank's stream may be longer.


def _count_samples(own: int, checksum: int | None, delivery: Delivery) -> int:
    """All rings' samples in this round. A rank whose loader has ended has no `checksum`."""
    counts, checksums = zip(*Ring(0).gather([own, checksum], _NAME), strict=True)
    if delivery.checks and len(set(checksums)) > 1:
        raise ValueError(_WHOLE_DATASET)
    return sum(delivery.rings.one_of_each(list(counts)))


def _first_ranks_batch(batch: Any, rings: Rings) -> Any:
    """A data set or a collator may be random, so all ranks of a ring take the first one's batch."""
    if rings.batch_group is None or rings.batch_group.size() == 1:
        return batch

    def first_ranks(x: Any) -> Any:
        values = [x]
        dist.broadcast_object_list(values, group=rings.batch_group, group_src=0)
        return values[0]

    # NCCL broadcasts through the GPUs, which a long video would fill. So that goes in pieces.
    is_first = rings.batch_group.rank() == 0
    media = _large_media(batch) if is_first else {}
    if media:
        batch = copy.copy(batch)
        batch.update({name: x.to("meta") for name, x in media.items()})
    batch, names = first_ranks((batch, list(media)))
    for name in names:
        x = (
            media[name].contiguous()
            if is_first
            else batch[name].new_empty(batch[name].shape, device="cpu")
        )
        for piece in x.view(-1).split(_PIECE):
            if is_first:
                first_ranks(piece.clone())  # A view's pickle would have all of its base.
            else:
                piece.copy_(first_ranks(None))
        batch[name] = x
    return batch


def _large_media(batch: Any) -> dict[str, torch.Tensor]:
    """Those of which each rank's model takes only its own part to the GPU."""
    found = kept_on_host(batch) if isinstance(batch, MutableMapping) else {}
    return {name: x.tensor for name, x in found.items()}


@contextmanager
def _first_ranks_random_state(loader: Any, sampler: DealtBatchSampler | None) -> Iterator[None]:
    """The loader's generators keep rank 0's state, and the global one has it within this block."""
    order = getattr(sampler, "sampler", None)
    if isinstance(order, SeedableRandomSampler):  # Without a `data_seed`, it took this rank's seed.
        (order.initial_seed,) = broadcast_object_list([order.initial_seed])
    found = (getattr(owner, "generator", None) for owner in (loader, loader.dataset, order))
    generators = [x for x in found if isinstance(x, torch.Generator)]
    own = torch.get_rng_state()
    first, *states = broadcast_object_list([own, *(x.get_state() for x in generators)])
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    # Ranks that were seeded alike all move on, and so stay alike.
    with torch.random.fork_rng(devices=[], enabled=not torch.equal(own, first)):
        torch.set_rng_state(first)
        yield
