"""Models whose marked tokens all see each other, even across the text that lies between them."""

from typing import Any

import torch
import torch.nn.functional as F

from ring_attention.hf.context import ShardRun
from ring_attention.hf.features.feature import Feature, Forward
from ring_attention.nn.shards import document_starts

# For each type: the entry with the marks, and the mark of a token in the block.
MARKS = {"molmo2": ("mm_token_type_ids", 1), "paligemma": ("token_type_ids", 0)}


class OneBlock(Feature):
    """A ring's mask has a block for each run of marks, so a document may have only one."""

    def applies(self, model: Any) -> bool:
        return model.config.model_type in MARKS

    def around_forward(self, model: Any, run: ShardRun, forward: Forward) -> Any:
        if run.inputs.get(MARKS[model.config.model_type][0]) is not None:
            _check_one_run(model, run)
        return forward()


@torch.compiler.disable
def _check_one_run(model: Any, run: ShardRun) -> None:
    (name, mark), ring = MARKS[model.config.model_type], run.ring
    marked = run.inputs[name] == mark
    if run.inputs.get("attention_mask") is not None:
        marked &= run.inputs["attention_mask"].bool()
    marked = ring.unshard(marked.byte()).cpu().bool()
    index = torch.arange(ring.seq_len, device="cpu")
    starts = document_starts(ring.unbranched_documents(), index).expand_as(marked)
    begins = marked & (~marked.roll(1, 1) | (starts == index))
    runs = F.pad(begins.cumsum(1), (1, 0))
    if (runs[:, 1:] - runs.gather(1, starts) > 1).any():
        raise ValueError(
            f"{type(model).__name__} lets all tokens whose {name} is {mark} see each other, and a "
            "ring can follow that only if no text lies between them. Give each document one run "
            "of such tokens, or run without shard_batch."
        )
