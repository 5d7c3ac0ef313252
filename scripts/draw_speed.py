"""Draws docs/speed.svg from the tables of docs/performance.md. Needs the `plot` extra."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# Each panel's title, and the heading and column of its ratios. Every column compares lazy mode with
# PyTorch's quickest mode on that machine, so that all bars have the same baseline.
PANELS = {
    "gpu": ("GPU: H100", "GPU", "Lazy ratio"),
    "cpu": ("CPU: two EPYC cores with AVX-512", "CPU", "Lazy ratio"),
    "old": ("CPU: first-generation EPYC", "Other architectures", "EPYC ratio"),
}
TITLE = "A training step in miniflow's lazy mode, against PyTorch's quickest mode"
CAPTION = (
    "Each bar is PyTorch's time divided by miniflow's, so longer is quicker. "
    "Sizes are layers x width.\n"
    "On the GPU, PyTorch runs torch.compile in a CUDA graph; on a CPU, the quicker of eager and "
    "torch.compile."
)
INK, BLUE = "#1f2328", "#6aa6e0"
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 10, "text.color": INK}


def table_under(heading: str) -> dict[str, dict[str, str]]:
    """The rows of the first table after this heading, by workload."""
    section = (DOCS / "performance.md").read_text("utf-8").split(f"# {heading}\n\n")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    names, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    return {row[1]: dict(zip(names, row)) for row in rows}


def label(workload: str) -> str:
    if sizes := table_under("The workloads").get(workload):
        return f"{sizes['Model']}, {sizes['Layers']} x {sizes['Width']}"
    return workload.replace("resnet50-b", "ResNet-50, batch ")


def draw_panel(axes: Axes, title: str, heading: str, column: str) -> None:
    rows = table_under(heading)
    ratios = [float(row[column]) for row in rows.values()]
    bars = axes.barh(range(len(rows)), ratios, 0.7, color=BLUE, tick_label=[*map(label, rows)])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set(xlim=(0, 2.05), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks([0, 1], ["0", "PyTorch = 1"])
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw() -> Figure:
    # An opaque background keeps the chart readable on a dark page too.
    figure = Figure((9.5, 4.2), layout="constrained", facecolor="white")
    for name, axes in figure.subplot_mosaic([["gpu", "cpu"], ["gpu", "old"]]).items():
        draw_panel(axes, *PANELS[name])
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.08)
    figure.suptitle(TITLE, fontsize=13, fontweight="bold")
    figure.supxlabel(CAPTION, fontsize=9)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context(STYLE):
        draw().savefig(DOCS / "speed.svg", metadata={"Date": None})
