"""How results show in a notebook."""

import base64
import html
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.overlays import to_rgb
from maskline.modules.report.galleries import as_uri
from maskline.modules.report.rendering import rendered
from maskline.modules.wording import describe_interval, figure


def table_view(
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[Any]],
    notes: Sequence[str] = (),
    pictures: Sequence[tuple[str, str]] = (),
) -> str:
    """Each of the `pictures` is a caption and a data URI."""
    return rendered("notebook.html", title=title, headings=headings, rows=list(rows), notes=notes, pictures=pictures)


def scores_view(title: str, metrics: dict[str, Any], notes: Sequence[str], other: dict[str, Any] | None = None) -> str:
    def by_row(scores: dict[str, Any]) -> list[Any]:
        return [*(scores["iou"].get(name) for name in metrics["iou"]), scores["miou"]]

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
    """In a frame, so that its styles stay out of the notebook's."""
    content = html.escape(page.read_text("utf-8"))
    return f'<iframe sandbox title="Report" srcdoc="{content}" style="width: 100%; height: 600px; border: 0"></iframe>'
