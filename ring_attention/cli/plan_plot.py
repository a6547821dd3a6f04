"""`ring-attention plan --plot`: a picture of each rank's work at each step, with matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import click

from ring_attention.planning.forecast import Forecast

_LABELLED_RANKS = 16


def draw(forecasts: Sequence[Forecast], path: Path) -> None:
    """Write one panel for each forecast to `path`, with a layout's two strategies side by side."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise click.ClickException("--plot needs: pip install 'ring-attention[plot]'") from None

    figure = Figure(figsize=(11, 1.7 * len(forecasts)), layout="constrained")
    panels = figure.subplots(len(forecasts) // 2, 2, squeeze=False)
    for panel, row in zip(panels.flat, forecasts, strict=True):
        samples, steps = row.samples, _steps(row)
        work = [
            [sum(share * sample.pairs[hop] for hop, share in step.items()) for step in steps]
            for sample in samples
        ]
        mean = max(sum(map(sum, work)) / len(work), 1)
        shares = [[pairs / mean for pairs in by_step] for by_step in work]
        image = panel.imshow(shares, cmap="Blues", aspect="auto", vmin=0)
        figure.colorbar(image, label="work / a rank's mean total")
        efficiency = row.efficiency
        title = f"{row.layout}, {row.schedule.strategy}: modelled efficiency {efficiency:.2f}"
        panel.set(title=title, xlabel="step (in the cells: whose keys)", ylabel="rank")
        panel.locator_params(integer=True, min_n_ticks=1)
        ticks = range(0, len(samples), -(-len(samples) // _LABELLED_RANKS))
        panel.set_yticks(ticks, [str(samples[index].rank) for index in ticks])
        if len(samples[0].pairs) > _LABELLED_RANKS:  # In so small a ring, all ranks are sampled.
            continue
        dark = max(map(max, shares)) / 2
        for rank, sample in enumerate(samples):
            for step, hops in enumerate(steps):
                read = (hop for hop in hops if sample.fetched[hop] or sample.pairs[hop])
                label = " ".join(map(str, sorted((rank - hop) % len(samples) for hop in read)))
                colour = "white" if shares[rank][step] > dark else "black"
                panel.text(step, rank, label, ha="center", va="center", color=colour, size=8)
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Cannot write {path}: {error}") from None


def _steps(row: Forecast) -> list[dict[int, float]]:
    """For each step or backward chunk, its share of the work with the keys from each hop."""
    if row.schedule.strategy == "ring":
        return [{hop: 1.0} for hop in range(row.steps)]
    steps, others = [], range(1, len(row.samples[0].pairs))
    for chunk in row.schedule.chunks("backward"):
        shares = {0: chunk.heads.fraction * chunk.own.fraction} | dict.fromkeys(
            others, chunk.traffic
        )
        steps.append({hop: share for hop, share in shares.items() if share})
    return steps
