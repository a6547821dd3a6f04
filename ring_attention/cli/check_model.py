"""`ring-attention check --model`."""

import click

_RANKS = 3  # The fewest whose shards are uneven and have two different neighbours.


def check_model(name: str, timeout: int) -> bool:
    """Print how a small copy of the model `name` fares on a ring. Returns whether it matches."""
    try:
        from ring_attention.cli.local_ring import compare_all
        from ring_attention.hf.verify.compare import LIMIT
    except ImportError as error:
        raise click.ClickException(
            "--model needs transformers. Run: pip install 'ring-attention[hf]'"
        ) from error
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise click.ClickException(
            f"Cannot read the configuration of {name!r}. Pass a name on the Hub, or a folder with "
            f"a config.json, of an architecture that transformers has. ({error})"
        ) from error

    click.echo(f"Comparing a small {config.model_type} on {_RANKS} ranks with its unsharded run.")
    (verdicts,) = compare_all([config], _RANKS, timeout, ("text", "media"))
    for subject, verdict in verdicts.items():
        largest = (
            f"The largest error is {verdict.error:.1e}, in {verdict.detail}; the limit is {LIMIT}."
        )
        batches = "plain, padded and packed" if subject == "text" else "padded and packed"
        texts = {
            "matches": f"It matches on {batches} batches. {largest}",
            "wrong": f"FAULT: It differs, so do not train it on a ring. {largest}",
            "refused": f"It is refused. {verdict.detail}",
            "crashes": f"FAULT: It fails on a ring. {verdict.detail}",
            "unbuilt": f"It is not checked: no small copy runs even unsharded. {verdict.detail}",
        }
        click.echo(f"{subject.capitalize()}: " * (len(verdicts) > 1) + texts[verdict.outcome])
    # Media that are refused, or that could not be checked, do not stop training on text.
    outcomes = {verdict.outcome for verdict in verdicts.values()}
    return verdicts["text"].outcome == "matches" and not outcomes & {"wrong", "crashes"}
