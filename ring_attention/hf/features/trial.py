"""A model that has never been compared on a ring stands a trial, before its first shard.

Its language model runs a few tokens whole, and again with every token's neighbours on other ranks.
Each part of each layer must give the same both times. The parts are compared one by one, since a
faulty one may as yet add little to the hidden states.
"""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ring_attention.hf.batch.notes import notes_of
from ring_attention.hf.context import ShardRun, within
from ring_attention.hf.features.compared_types import COMPARED
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.hf.structure import language_model, layers_of, token_modules
from ring_attention.ring import Ring

_KNOWN_LIBRARIES = ("transformers", "torch", "peft")
_TOKENS_A_RANK = 7
_BEFORE_COMPILING = "This model is compared with its unsharded run first. Run one shard uncompiled."

Outputs = dict[nn.Module, list[Tensor]]  # Of each part, in the order in which they first end.


class Trial(Feature):
    def applies(self, model: Any) -> bool:
        kind = model.config.get_text_config().model_type
        if kind not in COMPARED and kind.removesuffix("_text") not in COMPARED:
            return True
        sources = {type(part).forward.__module__ for part in token_modules(language_model(model))}
        return any(source.partition(".")[0] not in _KNOWN_LIBRARIES for source in sources)

    def install(self, model: Any) -> None:
        self.text = language_model(model)
        self.text.awaits_ring_trial = True

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        # A ring of one takes part beside larger ones, since FSDP2 gathers weights for each pass.
        if self.text.awaits_ring_trial and notes_of(run.ring).compares_models:
            self._stand(model, run)
        return forward()

    @torch.compiler.disable(reason=_BEFORE_COMPILING)
    def _stand(self, model: Any, run: ShardRun) -> None:
        length = _TOKENS_A_RANK * run.ring.size
        ring = Ring(length, run.ring.group, layout="striped")
        whole, shard = (self._outputs(model, run, x) for x in (Ring.alone(length), ring))
        differing = _first_that_differs(whole, shard, ring)
        if name := next(filter(None, ring.gather(differing, "a model's trial")), None):
            raise ValueError(
                f"{type(model).__name__} cannot run on a ring: its {name} gives other results on a "
                "shard than on the whole sequence, so it reads or counts tokens outside attention. "
                "Have it take positions from position_ids, and mix tokens through "
                "ring_attention.nn.with_halo or a scan, with the keyword ring that layers get."
            )
        self.text.awaits_ring_trial = False

    def _outputs(self, model: Any, run: ShardRun, ring: Ring) -> Outputs:
        text, outputs = self.text, defaultdict(list)

        def keep(part: nn.Module, _: Any, output: Any) -> None:
            x = output[0] if isinstance(output, tuple | dict) and output else output
            if isinstance(x, Tensor) and x.is_floating_point():
                outputs[part].append(x.clone())

        # Media may still be on the host, so only the tokens tell the device.
        given = (run.inputs.get(name) for name in ("input_ids", "inputs_embeds"))
        positions = ring.positions[None].to(next(x for x in given if x is not None).device)
        ids = (7 * positions + 3) % text.config.vocab_size
        inputs = {"input_ids": ids, "position_ids": positions, "ring": ring, "return_dict": True}
        modes, layers = {part: part.training for part in text.modules()}, layers_of(model)
        parts = {*text.children(), *layers, *(x for layer in layers for x in layer.children())}
        with ExitStack() as stack, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for part in parts:
                stack.enter_context(part.register_forward_hook(keep))
            stack.callback(self._restore, modes)
            text.awaits_ring_trial = False
            text.eval()
            # If the language model is the one that is running, its own hooks have run.
            keep(text, None, within(None, text.forward if text is model else text, **inputs))
        return outputs

    def _restore(self, modes: dict[nn.Module, bool]) -> None:
        self.text.awaits_ring_trial = True
        for part, training in modes.items():
            part.training = training


def _first_that_differs(whole: Outputs, shard: Outputs, ring: Ring) -> str | None:
    """The median over tokens is compared, since rounding may send a few to other experts."""
    rounding = max(torch.finfo(x.dtype).eps for xs in whole.values() for x in xs)
    for part, outputs in whole.items():
        for true, found in zip(outputs, shard[part], strict=False):
            if (true.shape[:2], found.shape[:2]) == ((1, ring.seq_len), (1, _TOKENS_A_RANK)):
                true, found = (
                    x.reshape(_TOKENS_A_RANK, -1).float() for x in (true[0, ring.positions], found)
                )
                errors = (found - true).norm(dim=1) / true.norm(dim=1).clamp(min=1e-30)
                if errors.median() > rounding ** (1 / 3):
                    return type(part).__name__
    return None
