"""`generate()`: read a prompt on the ring, and decode with a cache that stays sharded."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.integrations.fsdp import is_fsdp_managed_module

from ring_attention.groups import Group
from ring_attention.hf.batch import FOR_LOSS
from ring_attention.hf.context import current_run
from ring_attention.hf.generation.cache import ShardedCache, Share
from ring_attention.hf.generation.options import Request, read_request
from ring_attention.hf.sharding import shard_batch
from ring_attention.ring import Ring

_NAME = "hf.generate()"


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    group: Group = None,
    **options: Any,
) -> Any:
    """What `model.generate` returns, on every rank, with each holding a part of the K/V cache.

    All ranks of the ring call it together, with the same prompt and options. Its first rank picks
    the tokens, so only that rank's seed counts.

    Args:
        model: A causal language model that went through `enable`, in `eval()` mode, within its
            wrappers, such as peft's or FSDP2's.
        input_ids: `(batch, length)`, the whole prompts, padded on the left.
        attention_mask: `(batch, length)`, 0 on padding.
        group: The ring's `ProcessGroup` or 1-D `DeviceMesh`. The default is the world.
        options: Those of `model.generate`, for greedy decoding or sampling. A `streamer` and
            `stopping_criteria` may be passed on some ranks only.

    Returns:
        `(batch, length + new tokens)`, or with `return_dict_in_generate` an output with no cache.

    Raises:
        ValueError: An option or a part of the model, which it names, does not work on a ring.
    """
    streamer, synced = options.pop("streamer", None), options.pop("synced_gpus", None)
    if synced is None:
        synced = isinstance(model, nn.Module) and any(map(is_fsdp_managed_module, model.modules()))
    # Where weights are gathered, the other rings take part in every forward pass.
    in_step = None if synced else group
    ranks, everyone = Ring(0, group), Ring(0, in_step)
    with everyone.checked():
        request = read_request(model, input_ids, attention_mask, options)
    everyone.agree(_NAME, {})
    ranks.agree(_NAME, _compared_fields(request))

    decoder = _Decoder(model, request, group, in_step)
    with everyone.checked():
        sequences = _Sequences(request, streamer, ranks)
    while not all(everyone.gather(finished := bool(sequences.ended.all()), _NAME)):
        logits = decoder.next_logits(sequences.tokens)
        if not finished:  # Otherwise the pass was only for another ring's sake.
            with everyone.checked():
                sequences.extend(logits)
    if streamer is not None:
        streamer.end()
    if not request.config.return_dict_in_generate:
        return sequences.tokens
    tokens = cast(torch.LongTensor, sequences.tokens)
    return GenerateDecoderOnlyOutput(tokens, scores=sequences.scores, logits=sequences.logits)


def _compared_fields(request: Request) -> dict[str, object]:
    fields = {name: x for name, x in vars(request.config).items() if not name.startswith("_")}
    # A tensor's text names its device, which is another on each rank.
    values = {name: x.tolist() if torch.is_tensor(x) else x for name, x in sorted(fields.items())}
    return values | {"logits_processor": [type(x).__name__ for x in request.logits_processor]}


class _Decoder:
    """A model that has read a prompt on the ring, and takes one token at a time on all ranks."""

    def __init__(self, model: nn.Module, request: Request, group: Group, in_step: Group) -> None:
        self._model, self._device = model, request.inner.device
        self._alone = Ring.alone(1)  # To the model, a token is a whole sequence.
        real, length = request.attention_mask.to(self._device), request.input_ids.shape[1]
        positions = (real.long().cumsum(1) - 1).masked_fill(real == 0, 0)
        self._padding = length - 1 - positions[:, -1:]  # From a new token's position to its place.

        ids = request.input_ids.to(self._device)
        batch = {"input_ids": ids, "attention_mask": real, "position_ids": positions}
        shard = shard_batch(batch, group, loss_group=in_step)
        self._cache = ShardedCache(Share(shard["ring"], length, request.config.max_length))
        inputs = {name: x for name, x in shard.items() if name not in FOR_LOSS}
        with self._cache.in_use(None), _one_row_of_logits(request.inner):
            model(**inputs, sharded_cache=self._cache)

    def next_logits(self, sequences: Tensor) -> Tensor:
        """The logits after the last token. A prompt's runs again, so that all ranks get them."""
        place = sequences.shape[1] - 1
        with self._cache.share.ring.in_step(_NAME), self._cache.in_use(place):
            outputs = self._model(
                input_ids=sequences[:, -1:].to(self._device),
                position_ids=place - self._padding,
                ring=self._alone,
                sharded_cache=self._cache,
                return_dict=True,
            )
        return outputs.logits[:, -1].to(sequences.device, torch.float32, copy=True)


@contextmanager
def _one_row_of_logits(model: Any) -> Iterator[None]:
    """A prompt's logits are of no use, and would be its largest tensor."""

    def shorten(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        run = current_run()
        return args if run is None or run.cache is None else (args[0][:, -1:], *args[1:])

    head = model.get_output_embeddings()
    with nullcontext() if head is None else head.register_forward_pre_hook(shorten):
        yield


class _Sequences:
    """The tokens so far. A user's code runs just before the ranks meet, so all hear its errors."""

    def __init__(self, request: Request, streamer: Any, ranks: Ring) -> None:
        self._request, self._streamer, self._ranks = request, streamer, ranks
        self.tokens, config = request.input_ids, request.config
        self.ended = torch.zeros_like(self.tokens[:, 0], dtype=torch.bool)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._stream(self.tokens)

    def extend(self, logits: Tensor) -> None:
        """Add the first rank's choice to each sequence, so that the ranks cannot drift apart."""
        with self._ranks.checked():
            own = self._choose(logits)
        chosen = self._gather(own)[0]
        self.tokens = torch.cat([self.tokens, chosen[:, None]], 1)
        with self._ranks.checked():
            self._stream(chosen)
            ended = self.ended | self._request.stopping_criteria(self.tokens, self.scores)
        self.ended = self._gather(ended).any(0)  # A time limit runs out on one rank first.

    def _choose(self, logits: Tensor) -> Tensor:
        request, pad = self._request, self._request.pad_token
        if self.logits is not None:
            self.logits += (logits.clone(),)  # A processor may work in place.
        scores = request.logits_processor(self.tokens, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if request.config.do_sample:
            chosen = scores.softmax(-1).multinomial(1)[:, 0]
        else:
            chosen = scores.argmax(-1)
        return chosen if pad is None else chosen.masked_fill(self.ended, pad)

    def _gather(self, x: Tensor) -> Tensor:
        return x.new_tensor(self._ranks.gather(x.tolist(), _NAME))

    def _stream(self, tokens: Tensor) -> None:
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
