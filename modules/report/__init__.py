"""The HTML report of a run."""

REPORT_FILE = "report.html"
