"""Plots of results. matplotlib is optional, and is imported only when a plot is asked for."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

Line = tuple[Sequence[float], Sequence[float]]  # x and y

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: str | os.PathLike[str]) -> None:
    """Raises a ValueError unless a plot can be drawn in this format. Call it before a long run."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot tell which format to plot {path} in; end its name in one of {', '.join(_SUFFIXES)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ValueError(f"plotting {path} needs matplotlib; run: pip install 'jax-moe-offload[plot]'") from error


def plot_lines(
    path: str | os.PathLike[str],
    panels: Mapping[str, Mapping[str, Line]],
    *,
    title: str,
    x_label: str,
    y_label: str,
    floor: float | None = 0,
    rows: int = 1,
) -> None:
    """Draws `{panel's title: {label: (x, y)}}` in `rows` equal rows, above one legend. A row shares its y axis.

    The y axis starts at `floor`, or with None just under the lowest point.
    """
    check_plot(path)
    from matplotlib.figure import Figure  # Not pyplot, which has global state and looks for a display.

    labels, columns = list(dict.fromkeys(label for lines in panels.values() for label in lines)), len(panels) // rows
    figure = Figure(figsize=(1.5 + 4.5 * columns, 1.2 + 3.4 * rows), layout="constrained")
    grid, drawn = figure.subplots(rows, columns, sharex=True, sharey="row", squeeze=False), {}
    for axes, (name, lines) in zip(grid.flat, panels.items(), strict=True):
        for label, (x, y) in lines.items():
            index = labels.index(label)
            marker = "os^Dv"[index % 5] if len(x) <= 32 else ""
            (drawn[label],) = axes.plot(x, y, color=f"C{index}", marker=marker, markersize=4)
        axes.set_title(name, parse_math=False)
        axes.set(xlabel=x_label)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[:, 0]:
        axes.set(ylabel=y_label, ylim=(floor, None))
    figure.legend(list(drawn.values()), list(drawn), loc="outside lower center", ncols=1 + 2 * columns, frameon=False)
    # Not matplotlib's `wrap`, which takes the dollars in a file's name for mathematics, and raises.
    figure.suptitle(textwrap.fill(title, 60 * columns, break_on_hyphens=False), parse_math=False)
    figure.savefig(Path(path).expanduser(), dpi=130)


def plot_experts(path: str | os.PathLike[str], usage: np.ndarray, resident: np.ndarray, *, title: str) -> None:
    """Draws `usage` [layers, experts] in blue where `resident` and in red elsewhere, so dark red is what misses."""
    check_plot(path)
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap, PowerNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, min(2.5 + 0.1 * len(usage), 9)), layout="constrained")
    grid, totals = figure.subplots(1, 2, sharey=True, width_ratios=(7, 1))
    scale = PowerNorm(0.5, 0, max(1, usage.max()))  # Usage has a long tail.
    for shown, colours, label in ((resident, "Blues", "In a slot"), (~resident, "Reds", "Without a slot")):
        tinted = ListedColormap(colormaps[colours](np.linspace(0.15, 1, 256)))  # An unused expert keeps its hue.
        image = grid.imshow(np.ma.array(usage, mask=~shown), tinted, scale, aspect="auto", interpolation="nearest")
        figure.colorbar(image, ax=totals, label=f"{label}: times chosen", aspect=30, fraction=0.2)
    grid.set(xlabel="Expert", ylabel="Layer")
    totals.barh(np.arange(len(resident)), resident.sum(axis=1), color="C0")
    totals.set(xlabel="Slots")
    totals.spines[["top", "right"]].set_visible(False)
    for axis in (grid.xaxis, grid.yaxis, totals.xaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    figure.suptitle(title, parse_math=False)
    figure.savefig(Path(path).expanduser(), dpi=130)
