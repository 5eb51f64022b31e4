"""Draws the README's chart from the ratios that the parts have just measured."""

from collections.abc import Sequence

from benchmarks.common import CORES, Headline

_EXACT_COLOUR, _LOSSY_COLOUR = "#2a6fb0", "#d9822b"


def draw(headlines: Sequence[Headline], file: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(9, 1.1 + 0.55 * len(headlines)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{each.work}\nagainst {each.peer}" for each in headlines],
        [each.times_as_fast for each in headlines],
        color=[_LOSSY_COLOUR if each.is_lossy else _EXACT_COLOUR for each in headlines],
        height=0.6,
    )
    axes.bar_label(bars, fmt=lambda ratio: f"{ratio:.3g}\u00d7", padding=4, fontweight="bold")
    axes.invert_yaxis()  # The first headline is at the top.
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.margins(x=0.13)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Times as fast as the peer, on {CORES} CPU cores")
    kinds = {
        "Both read the same files": _EXACT_COLOUR,
        "Only raypipe reads a lossy pack": _LOSSY_COLOUR,
    }
    patches = [Patch(color=colour, label=label) for label, colour in kinds.items()]
    axes.legend(handles=patches, loc="lower right", frameon=False)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "raypipe"}):
        figure.savefig(file, metadata={"Date": None} if file.endswith(".svg") else None)
