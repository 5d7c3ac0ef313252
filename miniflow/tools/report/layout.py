"""Places boxes, frames and arrows with Graphviz, which gets only sizes and never a user's text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pygraphviz

_POINTS = 72  # points in an inch, which is Graphviz's unit of size
_LARGE = 300  # with more boxes than this, a rougher layout is worth the time that it saves
# An empty label that reserves room for a title. Real text would make Graphviz load fonts.
_BLANK = '<<table width="{}" height="14" fixedsize="true"><tr><td></td></tr></table>>'


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Layout(NamedTuple):
    width: float
    height: float
    boxes: dict[int, Rectangle]
    frames: list[Rectangle]
    arrows: dict[tuple[int, int], str]  # as SVG paths


def lay_out(
    sizes: Mapping[int, tuple[float, float]],
    arrows: Mapping[tuple[int, int], bool],
    frames: Sequence[tuple[range, int]],
) -> Layout:
    """Lay out boxes of the given sizes, with arrows between them and frames around them.

    An arrow maps to True if it should point down. A frame is given as its boxes and the width of
    its title, and must be listed before the frames inside it.
    """
    graph = pygraphviz.AGraph(directed=True, ranksep=0.3, nodesep=0.25, newrank=True)
    if len(sizes) > _LARGE:
        graph.graph_attr.update(nslimit=2, nslimit1=2, mclimit=0.2, splines="line")
    graph.node_attr.update(shape="box", fixedsize=True, label="")
    graph.edge_attr.update(arrowsize=0.6)
    for box, (width, height) in sizes.items():
        graph.add_node(box, width=width / _POINTS, height=height / _POINTS)
    clusters: list[Any] = []
    for members, title_width in frames:
        around = (c for c, (outer, _) in zip(clusters, frames) if members.start in outer)
        cluster = [graph, *around][-1].add_subgraph(name=f"cluster{len(clusters)}")
        cluster.graph_attr.update(label=_BLANK.format(title_width), margin=10)
        cluster.add_nodes_from(box for box in members if box in sizes)
        clusters.append(cluster)
    for (tail, head), downwards in arrows.items():
        graph.add_edge(tail, head, constraint=downwards)
    graph.layout("dot")

    *_, width, top = _numbers(graph.graph_attr["bb"])

    def point(text: str) -> str:
        x, y = _numbers(text)
        return f"{x:.0f},{top - y:.0f}"

    def path(spline: str) -> str:
        """Convert Graphviz's spline, "e,TIP START CONTROL CONTROL END ...", to an SVG path."""
        tip, start, *curves = map(point, spline.removeprefix("e,").split())
        return f"M{start} C{' '.join(curves)} L{tip}"

    def placed(box: int) -> Rectangle:
        (x, y), (width, height) = _numbers(graph.get_node(box).attr["pos"]), sizes[box]
        return Rectangle(round(x - width / 2), round(top - y - height / 2), width, height)

    corners = (_numbers(cluster.graph_attr["bb"]) for cluster in clusters)
    return Layout(
        width,
        top,
        {box: placed(box) for box in sizes},
        [Rectangle(x0, top - y1, x1 - x0, y1 - y0) for x0, y0, x1, y1 in corners],
        {ends: path(graph.get_edge(*ends).attr["pos"]) for ends in arrows},
    )


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
