"""The model's passes in `generate()`: over a prompt, over what follows a cache, and for a token."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ring_attention.groups import Group
from ring_attention.hf.batch import without_loss
from ring_attention.hf.context import current_run
from ring_attention.hf.features.positions import numbers_by_media, whole_positions
from ring_attention.hf.features.rotary import scales_by_length
from ring_attention.hf.generation.cache import CachedTokens, ShardedCache
from ring_attention.hf.generation.keys import take_rows
from ring_attention.hf.generation.options import Request
from ring_attention.hf.sharding import shard_batch
from ring_attention.ring import Ring

NAME = "hf.generate()"
# All ranks read what follows a cache, this many tokens at a time. Each gets every rank's results.
CHUNK_TOKENS = 256


class Decoder:
    """A model that has read its prompts, and takes one token at a time on all ranks.

    Equal neighbouring rows are read once. `in_step` has the ranks that must make the same passes.
    """

    def __init__(self, model: nn.Module, request: Request, group: Group, in_step: Group) -> None:
        self._model, self._request, self._device = model, request, request.inner.device
        self._alone = Ring.alone(1)  # To the model, a token is a whole sequence.
        ids, real = request.input_ids.cpu(), request.attention_mask.cpu()
        positions = (real.long().cumsum(1) - 1).masked_fill(real == 0, 0)
        whole = {"input_ids": ids, "attention_mask": real, "position_ids": positions}
        differs = ((ids[1:] != ids[:-1]) | (real[1:] != real[:-1])).any(1)
        # Equal tokens may stand for different media, whether passed now or read into a cache.
        if request.media:
            copies = request.config.num_return_sequences or 1
            differs |= torch.arange(1, len(ids), device="cpu") % copies == 0
        elif request.cached is not None:
            differs |= request.cached_rows.diff() != 0
        is_first = F.pad(differs, (1, 0), value=True)
        owners = is_first.cumsum(0) - 1
        batch = {name: x[is_first] for name, x in whole.items()}

        self._shift = torch.zeros_like(positions[:, -1:])
        if request.cached is not None:
            self._shift = request.cached.position_shift[request.cached_rows]
            batch["position_ids"] = (positions + self._shift)[is_first]
        elif numbers_by_media(request.inner, request.media):
            with Ring(0, in_step).checked():
                batch["position_ids"] = whole_positions(request.inner, batch | request.media)
            self._shift = batch["position_ids"][..., -1:].amax(0)[owners] - positions[:, -1:]
        # From a new token's position to its place.
        self._padding = (ids.shape[1] - 1 - positions[:, -1:] - self._shift).to(self._device)

        batch = {name: x.to(self._device) for name, x in batch.items()}
        if request.cached is None:
            logits = self._read_prompt(batch | request.media, group, in_step)
        else:
            rows = request.cached_rows[is_first]
            logits = self._read_on(request.cached, rows, batch, Ring(0, group), Ring(0, in_step))
        self._cache.open(owners, range(ids.shape[1], request.config.max_length - 1))
        self._first_logits = take_rows(logits, owners)

    def next_logits(self, sequences: Tensor) -> Tensor:
        """The logits after the last token."""
        place, logits = sequences.shape[1] - 1, self._first_logits
        if place >= self._request.input_ids.shape[1]:
            ids = sequences[:, -1:].to(self._device)
            logits = self._run(place, {"input_ids": ids, "position_ids": place - self._padding})
        return logits.to(sequences.device, torch.float32, copy=True)

    def idle(self, sequences: Tensor) -> None:
        """A pass for the sake of a ring that has not ended."""
        place, ids = sequences.shape[1] - 2, sequences[:, -2:-1].to(self._device)
        inputs = {"input_ids": ids, "position_ids": (place - self._padding).clamp(min=0)}
        self._run(place, inputs, is_idle=True)

    def cached(self, sequences: Tensor) -> CachedTokens:
        """The cache, which has all but the last token, as transformers' has."""
        ids, real = sequences[:, :-1], self._request.attention_mask
        real = F.pad(real, (0, ids.shape[1] - real.shape[1]), value=1)
        return self._cache.closed(self._request.inner, ids, real, self._shift)

    def _read_prompt(self, batch: dict[str, Tensor], group: Group, in_step: Group) -> Tensor:
        """Run the prompt as a shard. The rank with its last token gives all others the logits."""
        shard, last = shard_batch(batch, group, loss_group=in_step), batch["input_ids"].shape[1] - 1
        ring, inputs = shard["ring"], without_loss(shard)
        self._cache = ShardedCache(ring, last + 1)
        owner = next(rank for rank, held in enumerate(ring.shards) if last in held)
        index = int(torch.searchsorted(ring.positions, last)) if ring.rank == owner else 0
        with self._cache.in_use(None), _one_row_of_logits(self._request.inner, index):
            logits = self._model(**inputs, sharded_cache=self._cache, return_dict=True).logits
        logits = logits[:, index if logits.shape[1] > 1 else 0].contiguous()
        sent = [logits if ring.rank == owner else logits[:0]] * ring.size
        shapes = [(len(logits) * (rank == owner), logits.shape[1]) for rank in range(ring.size)]
        return ring.all_to_all((sent, shapes), operation=NAME)[0][owner]

    def _read_on(
        self,
        cached: CachedTokens,
        rows: Tensor,
        batch: dict[str, Tensor],
        ranks: Ring,
        everyone: Ring,
    ) -> Tensor:
        """Run the tokens that follow these `rows` of a cache, on every rank."""
        start, end = cached.get_seq_length(), batch["input_ids"].shape[1]
        self._cache = ShardedCache(ranks, cached.prompt_length)
        self._cache.resume(cached, rows, batch["attention_mask"][:, :start].cpu().bool())
        count = math.ceil((end - start) / CHUNK_TOKENS)
        if scales_by_length(self._request.inner.config.get_text_config()):
            count = 1  # Each chunk would get angles of its own.
        passes = max(everyone.gather(count, NAME))
        for places in torch.arange(start, end, device="cpu").tensor_split(count):
            first = int(places[0])
            chunk = {name: x[:, first : first + len(places)] for name, x in batch.items()}
            with _one_row_of_logits(self._request.inner, len(places) - 1):
                logits = self._run(first, chunk)
        for _ in range(passes - count):
            with _one_row_of_logits(self._request.inner, 0):
                self._run(first, chunk, is_idle=True)
        return logits

    def _run(self, place: int, inputs: dict[str, Tensor], is_idle: bool = False) -> Tensor:
        """The last logits of a pass in which every rank has all the tokens."""
        length, cache = inputs["input_ids"].shape[1], self._cache
        ring = self._alone if length == 1 else Ring.alone(length)
        with cache.ring.in_step(NAME), cache.in_use(place, is_idle):
            outputs = self._model(**inputs, ring=ring, sharded_cache=cache, return_dict=True)
        return outputs.logits[:, -1]


@contextmanager
def _one_row_of_logits(model: Any, index: int) -> Iterator[None]:
    """The other tokens' logits are of no use, and would be a prompt's largest tensor."""

    def shorten(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        run = current_run()
        if run is None or run.cache is None:
            return args
        return args[0][:, index : index + 1], *args[1:]

    head = model.get_output_embeddings()
    with nullcontext() if head is None else head.register_forward_pre_hook(shorten):
        yield
