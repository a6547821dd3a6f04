"""accelerate's loader, giving all ranks of a ring one batch and each ring another."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.utils import DataLoaderConfiguration, recursively_apply, send_to_device
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ring_attention.hf.accelerator.checksums import Glimpse, glimpse_of
from ring_attention.hf.accelerator.dealing import Deal, Dealt, DealtBatchSampler, DealtCollator
from ring_attention.hf.accelerator.rings import Rings
from ring_attention.hf.accelerator.shuffling import Shuffling
from ring_attention.hf.batch import FILLER, as_filler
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
    """How many samples of the current round of batches this ring has."""

    own: int
    batch_size: int | None  # That of a full batch, if the loader has one.


class Delivery(NamedTuple):
    """How the collator's batches reach the loop."""

    rings: Rings
    device: torch.device | None
    non_blocking: bool
    checks: bool
    sampler: DealtBatchSampler | None  # A stream has none.
    glimpse: Glimpse
    shuffling: Shuffling


def ring_loader(
    loader: DataLoader[Any],
    rings: Rings,
    config: DataLoaderConfiguration,
    shuffling: Shuffling,
    *,
    device: torch.device | None,
    checks: bool,
) -> DataLoader[Any]:
    """`loader`, prepared as accelerate prepares it in one process, and dealt to the rings."""
    if loader.num_workers and not loader.in_order:
        raise ValueError("With in_order=False, ranks would get different batches. Leave it out.")
    dataset, is_batched = loader.dataset, loader.batch_sampler is not None
    deal = Deal(rings.number, rings.own, getattr(loader.batch_sampler, "batch_size", None))
    options = {name: getattr(loader, name) for name in _KEPT.split()}
    if isinstance(dataset, IterableDataset):
        sampler, glimpse = None, Glimpse()
        options |= {"batch_size": (deal.batch_size or 1) * deal.rings}
        options |= {"drop_last": loader.drop_last}
    else:
        batches = loader.batch_sampler if is_batched else BatchSampler(loader.sampler, 1, False)
        sampler = options["batch_sampler"] = DealtBatchSampler(batches, deal)
        glimpse = glimpse_of(dataset) if checks else Glimpse()
    delivery = Delivery(rings, device, config.non_blocking, checks, sampler, glimpse, shuffling)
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
    with delivery.shuffling.epoch_start(loader, getattr(delivery.sampler, "sampler", None)):
        dealt = next(batches, None)  # This is where samplers shuffle.
    while dealt is not None:
        batch, own, checksum = dealt
        if (sampler := delivery.sampler) is not None:
            checksum = sampler.checksums.popleft()
            own = sampler.last_own if loader.end_of_dataloader else own
        _check_same_samples(checksum, delivery)
        loader.ring_share = Share(own, loader.collate_fn.deal.batch_size)
        batch = _first_ranks_batch(batch, delivery.rings)
        if not own and isinstance(batch, MutableMapping):
            batch[FILLER] = torch.tensor(True)
        if delivery.device is not None:
            on_host = list(_large_media(batch)) if delivery.rings.size > 1 else []
            batch = send_to_device(batch, delivery.device, delivery.non_blocking, on_host)
        yield batch if own else recursively_apply(as_filler, batch)
        dealt = next(batches, None)
    _check_same_samples(None, delivery)  # Another rank's stream may be longer.


def _check_same_samples(checksum: int | None, delivery: Delivery) -> None:
    """A rank whose loader has ended has no `checksum`."""
    if not delivery.checks:
        return
    found = Ring(0).gather([checksum, *delivery.glimpse], _NAME)
    checksums, lengths, firsts = map(set, zip(*found, strict=True))
    # A sample that is only sometimes changed at random may have seemed fixed to some of the ranks.
    if len(checksums) > 1 or len(lengths) > 1 or (len(firsts) > 1 and None not in firsts):
        raise ValueError(_WHOLE_DATASET)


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
