"""Fills in the templates of the audit's report, `tune`'s plot and the notebook's views. Users' text stays text."""

import base64
import html
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from maskline.modules import wording
from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.description import Description
from maskline.modules.data.overlays import to_rgb
from maskline.modules.evaluation.metrics import is_about_parts
from maskline.modules.evaluation.operating_points import Point, false_count, frontier
from maskline.modules.report.galleries import Row, as_uri, legend_of_panels
from maskline.modules.wording import describe_interval, describe_objects, figure

_WIDTH, _HEIGHT = 520, 300
_FOUND = {"region": "region", "object": "object", "part": "defective part"}


def rendered(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": wording.figure, "counted": wording.counted, "number": "{:,}".format}
    return environment.get_template(template).render(**values)


def table_view(
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[Any]],
    notes: Sequence[str] = (),
    pictures: Sequence[tuple[str, str]] = (),
) -> str:
    """Renders a table. Each of the `pictures` is a caption and a data URI."""
    return rendered("notebook.html", title=title, headings=headings, rows=list(rows), notes=notes, pictures=pictures)


def scores_view(title: str, metrics: dict[str, Any], notes: Sequence[str], other: dict[str, Any] | None = None) -> str:
    def by_row(scores: dict[str, Any]) -> list[Any]:
        return [*(scores["iou"].get(name) for name in metrics["iou"]), scores["miou"]]

    title += f". It {describe_objects(metrics['objects'])}" if "objects" in metrics else ""
    title += f". It {wording.describe_parts(metrics)}" if is_about_parts(metrics) else ""
    columns = {"Class": [*metrics["iou"], "mean"], "IoU": list(map(figure, by_row(metrics)))}
    if intervals := metrics.get("intervals"):
        columns[f"{intervals['confidence']:.0%} interval"] = list(map(describe_interval, by_row(intervals)))
    if other:
        columns["The other's IoU"] = list(map(figure, by_row(other)))
    return table_view(title, list(columns), zip(*columns.values(), strict=True), notes)


def plot_view(title: str, settings: dict[str, Any], plot: Path, notes: Sequence[str]) -> str:
    address = f"data:image/svg+xml;base64,{base64.b64encode(plot.read_bytes()).decode()}"
    return table_view(title, ["Setting", "Value"], settings.items(), notes, [("", address)])


def images_view(title: str, images: Sequence[tuple[Path, str]], notes: Sequence[str]) -> str:
    def small(path: Path) -> str:
        picture = Image.fromarray(to_rgb(read_image(path).pixels))
        picture.thumbnail((200, 200))
        return as_uri(picture)

    return table_view(title, (), (), notes, [(f"{path.name}: {note}", small(path)) for path, note in images])


def page_view(page: Path) -> str:
    """Shows a page in a frame, so that its styles stay out of the notebook's."""
    content = html.escape(page.read_text("utf-8"))
    return f'<iframe sandbox title="Report" srcdoc="{content}" style="width: 100%; height: 600px; border: 0"></iframe>'


def render_suspects(
    summary: str,
    batches: list[dict[str, Any]],
    rows: list[Row],
    data: Description,
    leave_out: str,
    warnings: list[str],
) -> str:
    values = {
        "batches": batches,
        "rows": rows,
        "leave_out": shlex.quote(leave_out),
        "warnings": warnings,
        "summary": summary,
    }
    page = rendered(
        "suspects.html", suspects=sum(batch["suspects"] for batch in batches), legend=legend_of_panels(data), **values
    )
    return page.encode("utf-8", "backslashreplace").decode()


def draw_trade_off(points: Sequence[Point], current: Point, chosen: Point | None) -> str:
    """Draws the plot, and gives an SVG file's text. With no defect to count, it plots the least score instead."""
    by_score, clean = current.unit == "part" and not current.regions, current.clean_images
    best = points if by_score else frontier(points)
    marked = {"now": current} | ({"suggested": chosen} if chosen and chosen is not current else {})
    most = max(4, *map(false_count, [*best, *marked.values()]))
    most += -most % 4  # so that the ticks are whole numbers
    scores = [point.min_score or 0 for point in (*best, *marked.values())]
    low, high = (min(0, *scores), max(1, *scores)) if by_score else (0, 1)

    def place(point: Point) -> tuple[float, float]:
        value = (point.min_score if by_score else point.recall) or 0
        return round(_WIDTH * false_count(point) / most, 1), round(_HEIGHT * (high - value) / (high - low), 1)

    return rendered(
        "trade_off.svg",
        width=_WIDTH,
        height=_HEIGHT,
        most=most,
        across=f"False alarms, among {clean:,} clean images" if clean else f"False {current.unit}s",
        upwards="Least score" if by_score else f"Found, of {wording.counted(current.regions, _FOUND[current.unit])}",
        ticks=[format(high - (high - low) * quarter / 4, ".1f" if by_score else ".0%") for quarter in range(5)],
        others=sorted({place(point) for point in points if false_count(point) <= most}),
        best=[(*place(point), point) for point in best],
        marked={name: place(point) for name, point in marked.items()},
    )
