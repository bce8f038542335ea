"""Draws the plots of docs/performance.md from that page's table of scores. It needs only matplotlib.

python benchmarks/plot_scores.py
"""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
TASKS = ("Pets", "CamVid")
SIDES = {"Maskline": ("#0072b2", "o"), "DINOv2 peer": ("#d55e00", "s")}
# Task, labels, budget, side, a remark, score, files a second.
ROW = re.compile(r"^\| (\w+) \| (\d+) \| (\d+) s \| ([^|,]+)(,[^|]*)? \| \**([\d.]+)\** \| ([\d.]+)?", re.MULTILINE)

if __name__ == "__main__":
    rows = ROW.findall((DOCS / "performance.md").read_text())
    figure, grid = pyplot.subplots(2, len(TASKS), figsize=(9, 6.5), sharey="col", layout="constrained")
    for task, by_labels, by_latency in zip(TASKS, *grid, strict=True):
        for side, (colour, marker) in SIDES.items():
            of_side = [row for row in rows if (row[0], row[3]) == (task, side)]
            style = {"color": colour, "marker": marker}
            usual = sorted((int(row[1]), float(row[5])) for row in of_side if not row[4])
            timed = [row for row in of_side if row[6] and int(row[1]) == max(int(other[1]) for other in of_side)]
            by_labels.plot([labels for labels, _ in usual], [score for _, score in usual], label=side, **style)
            by_latency.plot([1000 / float(row[6]) for row in timed], [float(row[5]) for row in timed], **style)
        by_labels.set(title=task, xlabel="Labelled images", ylabel="mIoU", xlim=(0, None))
        by_latency.set(xlabel="Milliseconds from a file to its mask", ylabel="mIoU, with all labels", xlim=(0, None))
    grid[0][0].legend()
    figure.savefig(DOCS / "images/scores.png", dpi=90)
