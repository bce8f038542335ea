"""The report of `maskline audit`."""

from typing import Any

from maskline.modules.data.description import Description
from maskline.modules.report.galleries import Row, legend_of
from maskline.modules.report.rendering import rendered


def render_suspects(
    summary: str,
    batches: list[dict[str, Any]],
    rows: list[Row],
    data: Description,
    leave_out: str,
    warnings: list[str],
) -> str:
    values = {"batches": batches, "rows": rows, "leave_out": leave_out, "warnings": warnings, "summary": summary}
    page = rendered(
        "suspects.html", suspects=sum(batch["suspects"] for batch in batches), legend=legend_of(data), **values
    )
    return page.encode("utf-8", "backslashreplace").decode()
