"""`generate()`: read a prompt on the ring, and decode with a cache that stays sharded."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.integrations.fsdp import is_fsdp_managed_module

from ring_attention.groups import Group
from ring_attention.hf.generation.decoder import NAME, Decoder
from ring_attention.hf.generation.options import Request, read_request
from ring_attention.patching import is_zero_partitioned
from ring_attention.ring import Ring

_SAME_PROMPT = "Give all ranks of a ring the same prompts, whole."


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
            `stopping_criteria` may be passed on some ranks only. `cache`, or `past_key_values`, is
            one that an earlier call returned, whose tokens `input_ids` starts with. It is not
            changed, so several calls may go on from it. Without a cache, the options may have a
            processor's images, video and sound.

    Returns:
        `(batch, length + new tokens)`, or with `return_dict_in_generate` an output that has this
        rank's part of the cache too.

    Raises:
        ValueError: An option or a part of the model, which it names, does not work on a ring.
    """
    streamer, synced = options.pop("streamer", None), options.pop("synced_gpus", None)
    if synced is None:
        synced = isinstance(model, nn.Module) and (
            is_zero_partitioned(model) or any(map(is_fsdp_managed_module, model.modules()))
        )
    # Where weights are gathered, the other rings take part in every forward pass.
    in_step = None if synced else group
    ranks, everyone = Ring(0, group), Ring(0, in_step)
    with everyone.checked():
        request = read_request(model, input_ids, attention_mask, options, ranks)
    everyone.agree(NAME, {"whether they pass a cache": request.cached is not None})
    with everyone.checked():
        ranks.expect_same("input_ids", request.input_ids.cpu(), _SAME_PROMPT)
        ranks.expect_same("attention_mask", request.attention_mask.cpu().long(), _SAME_PROMPT)
        ranks.agree(NAME, _compared_fields(request))
    everyone.agree(NAME, {})

    decoder = Decoder(model, request, group, in_step)
    logits = decoder.next_logits(request.input_ids)
    with everyone.checked():
        sequences = _Sequences(request, streamer, ranks)
        sequences.extend(logits)
    while not all(everyone.gather(finished := bool(sequences.ended.all()), NAME)):
        if finished:
            decoder.idle(sequences.tokens)
        else:
            logits = decoder.next_logits(sequences.tokens)
            with everyone.checked():
                sequences.extend(logits)
    if streamer is not None:
        streamer.end()
    if not request.config.return_dict_in_generate:
        return sequences.tokens
    tokens = cast(torch.LongTensor, sequences.tokens)
    # The last field is `cache` or `past_key_values`, by the version of transformers.
    cached: Any = decoder.cached(tokens)
    return GenerateDecoderOnlyOutput(tokens, sequences.scores, sequences.logits, None, None, cached)


def _compared_fields(request: Request) -> dict[str, object]:
    fields = {name: x for name, x in vars(request.config).items() if not name.startswith("_")}
    # A tensor's text names its device, which is another on each rank.
    values = {name: x.tolist() if torch.is_tensor(x) else x for name, x in sorted(fields.items())}
    cached = request.cached
    return values | {
        "logits_processor": [type(x).__name__ for x in request.logits_processor],
        "the cache's lengths": cached and [cached.prompt_length, cached.get_seq_length()],
    }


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
        return x.new_tensor(self._ranks.gather(x.tolist(), NAME))

    def _stream(self, tokens: Tensor) -> None:
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
