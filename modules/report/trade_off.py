"""The plot of `maskline tune`."""

from collections.abc import Sequence

from maskline.modules.evaluation.operating_points import Point, false_count, frontier
from maskline.modules.report.rendering import rendered

_WIDTH, _HEIGHT = 520, 300


def draw_trade_off(points: Sequence[Point], current: Point, chosen: Point | None) -> str:
    """An SVG file's text."""
    best, clean = frontier(points), current.clean_images
    marked = {"now": current} | ({"suggested": chosen} if chosen else {})
    most = max(4, *map(false_count, [*best, *marked.values()]))
    most += -most % 4  # so that the ticks are whole numbers

    def place(point: Point) -> tuple[float, float]:
        return round(_WIDTH * false_count(point) / most, 1), round(_HEIGHT * (1 - (point.recall or 0)), 1)

    return rendered(
        "trade_off.svg",
        width=_WIDTH,
        height=_HEIGHT,
        most=most,
        across=f"False alarms, among {clean:,} clean images" if clean else "False regions",
        regions=current.regions,
        others=sorted({place(point) for point in points if false_count(point) <= most}),
        best=[(*place(point), point) for point in best],
        marked={name: place(point) for name, point in marked.items()},
    )
