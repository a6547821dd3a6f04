"""`TokenScores` from whole logits, stated independently of the library's."""

import torch
import torch.nn.functional as F

from ring_attention.nn import TokenScores


def whole_scores(logits, labels):
    fields = (
        -F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view_as(labels),
        torch.distributions.Categorical(logits=logits).entropy(),
        logits.detach().mean(-1),
        (2 * logits.detach().log_softmax(-1)).logsumexp(-1),
        logits.argmax(-1) == labels,
    )
    return TokenScores(*(x * (labels != -100) for x in fields))
