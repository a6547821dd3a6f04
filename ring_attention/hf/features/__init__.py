"""The parts of models that need more than our attention. Each has a file, and a line here."""

from ring_attention.hf.features import (
    blocks,
    classifiers,
    dropout,
    experts,
    head,
    hybrids,
    latents,
    loops,
    loss,
    media,
    modality_experts,
    ngrams,
    positions,
    sparse,
    tied_weights,
    trial,
    vocabulary,
    weights,
    whole_embeddings,
    whole_loss,
)
from ring_attention.hf.features.feature import Feature

# An earlier feature's `around_forward` encloses a later one's.
FEATURES: list[type[Feature]] = [
    weights.Weights,
    tied_weights.UnevenTiedWeights,
    vocabulary.Vocabulary,
    trial.Trial,
    whole_loss.WholeLoss,
    dropout.Dropout,
    positions.OwnPositions,
    positions.LengthScaledRotary,
    positions.Temperature,
    blocks.OneBlock,
    media.Media,
    loops.Loops,
    head.DeferredHead,
    loss.CausalLoss,
    classifiers.TokenClassifier,
    classifiers.SequenceClassifier,
    classifiers.Pooler,
    experts.RouterLoss,
    modality_experts.ModalityExperts,
    hybrids.Mixers,
    ngrams.NGrams,
    sparse.Sparse,  # It takes its layers' `expand_kv` before `Latents` can.
    latents.Latents,
    whole_embeddings.WholeEmbeddings,
]
