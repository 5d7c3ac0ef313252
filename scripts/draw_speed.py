"""Draws docs/speed.svg from the tables of docs/performance.md. Needs the `plot` extra."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MODES = {
    "Lazy ratio": ("lazy, against PyTorch's quickest mode", "#2b6cb0"),
    "Eager ratio": ("eager, against PyTorch eager (CPU: its quicker mode)", "#dd8a3c"),
}


def table_under(heading: str) -> list[dict[str, str]]:
    section = (DOCS / "performance.md").read_text().split(f"### {heading}\n")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    names, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    return [dict(zip(names, row)) for row in rows]


def main() -> None:
    tables = {device: table_under(device) for device in ("GPU", "CPU")}
    figure = Figure((7, 6.5), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=[len(t) for t in tables.values()])
    for panel, (device, rows) in zip(panels, tables.items()):
        for side, (column, (label, colour)) in zip((-0.2, 0.2), MODES.items()):
            ratios = [float(row[column]) for row in rows]
            places = [i + side for i in range(len(rows))]
            bars = panel.barh(places, ratios, 0.38, color=colour, label=label)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
        panel.set_ylim(len(rows) - 0.5, -0.5)
        panel.set_title(device, loc="left")
        panel.axvline(1, color="black", linewidth=1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("PyTorch's time for a training step, over miniflow's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
