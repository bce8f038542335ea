"""The report of `maskline audit`."""

from typing import Any

from maskline.modules.data.description import Description
from maskline.modules.report.galleries import Row, legend_of
from maskline.modules.report.rendering import rendered


def render_suspects(
    pairs: list[dict[str, Any]],
    batches: list[dict[str, Any]],
    rows: list[Row],
    data: Description,
    leave_out: str,
    warnings: list[str],
) -> str:
    values = {"batches": batches, "rows": rows, "leave_out": leave_out, "warnings": warnings, "pairs": len(pairs)}
    page = rendered("suspects.html", suspects=sum(pair["suspect"] for pair in pairs), legend=legend_of(data), **values)
    return page.encode("utf-8", "backslashreplace").decode()
