"""The kinds of trainer that `RingTrainer` combines with. Each has a file, and a line here."""

from ring_attention.hf.trainer import distillation, groups, preferences, shards
from ring_attention.hf.trainer.kind import Kind

KINDS: list[type[Kind]] = [
    shards.Shards,
    preferences.Preferences,
    preferences.RewardModels,
    groups.Groups,
    distillation.Distillation,
]


def kind_of(trainer: type) -> type[Kind]:
    """The kind of the class's nearest base that has one. TRL's other trainers are refused."""
    served = {name: kind for kind in KINDS for name in kind.trainers}
    packages = [base.__module__.partition(".")[0] for base in trainer.__mro__]
    if "trl" in packages[: packages.index("ring_attention")]:
        raise TypeError(
            f"{trainer.__name__} has TRL's trainer before RingTrainer, whose methods it would thus "
            f"pass over. Put RingTrainer first: class {trainer.__name__}(hf.RingTrainer, ...)."
        )
    for package, base in zip(packages, trainer.__mro__, strict=True):
        name = base.__name__
        is_experimental = base.__module__.startswith("trl.experimental.")  # Names recur there.
        if (kind := served.get(f"{package}.{name}")) and not is_experimental:
            return kind
        if package == "trl" and name.endswith("Trainer"):
            raise TypeError(
                f"RingTrainer cannot spread the sequences of TRL's {base.__module__}.{name} over a "
                f"ring. Use one of {', '.join(served)}, or write the loop with "
                "hf.completion_log_probs."
            )
    raise AssertionError("a RingTrainer is a transformers.Trainer")
