"""`audit`: ranks the pairs by how likely their labels are wrong."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from maskline.modules.config.schema import Config
from maskline.modules.data.records import Encoder
from maskline.modules.data.survey.samples import Sample
from maskline.modules.events import Listener, ignore, with_progress
from maskline.modules.files import require_writable, write_atomically
from maskline.modules.labelling.evidence import Evidence, evidence_of
from maskline.modules.labelling.findings import is_weak, judged
from maskline.modules.report.galleries import Row, draw_panels
from maskline.modules.report.suspects import render_suspects
from maskline.modules.threads import in_threads, usable_cores
from maskline.modules.wording import counted
from maskline.pipeline.labelling.out_of_fold import out_of_fold
from maskline.pipeline.model_data import Location, config_with
from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir

_SUSPECT = 0.7  # a score
_SHOWN = (12, 200)  # pairs in the report
_LIST_HEADING = (
    "# Pairs whose labels may be wrong. Delete the lines of those that are right.\n"
    "# To train without the others: maskline run --config THIS-FILE ...\n"
)


@dataclass(frozen=True)
class Audit:
    summary: str
    pairs: list[dict[str, Any]]  # likeliest first
    batches: list[dict[str, Any]]  # by source and folder, the worst first
    report: str
    leave_out: str  # a config file that names the suspects
    warnings: list[str]

    def _repr_html_(self) -> str:
        from maskline.modules.report.notebook import page_view

        return page_view(Path(self.report))


def audit(
    data: Location | Sequence[Location] | None = None,
    folds: int = 5,
    *,
    out: Location | None = None,
    config: Config | None = None,
    workdir: Location | None = None,
    listener: Listener = ignore,
) -> Audit:
    """It changes no label. `out` is the folder for the report and the list; by default `audit` in the workdir."""
    config, place = config_with(config, data), Workdir(workdir or DEFAULT_WORKDIR)
    folder = Path(out).expanduser() if out else place.root / "audit"
    require_writable(folder)
    with out_of_fold(config, folds, place, listener) as done:
        samples, encoder = done.survey.samples, Encoder.of(done.survey)

        def weigh(at: int) -> Evidence:
            label = encoder.read(samples[at])[1]
            return evidence_of(label, done.predictions.probabilities(at), encoder.description.background)

        weighed = in_threads(weigh, range(len(samples)), min(usable_cores(), 4))
        evidence = list(with_progress(weighed, "Comparing", len(samples), listener))
        folds_and_steps = zip(done.folds, (record.steps for record in done.records), strict=True)
        weak = [(fold, steps) for fold, steps in folds_and_steps if is_weak([evidence[at] for at in fold], steps)]
        not_judged = {at for fold, _ in weak for at in fold}
        verdicts = judged(evidence, not_judged)
        order = sorted(range(len(samples)), key=lambda at: -verdicts[at][0])
        pairs = [_entry(samples[at], *verdicts[at], len(done.survey.labels)) for at in order]
        suspects = [pair["name"] for pair in pairs if pair["suspect"]]

        def row(at: int, pair: dict[str, Any]) -> Row:
            image, label = encoder.read(samples[at])
            panels = draw_panels(image.pixels, [label, done.predictions.mask(at)], encoder.description)
            return Row(pair["name"], f"{pair['finding']}; score {pair['score']:.2f}", *panels)

        rows = list(map(row, order[: min(max(len(suspects), _SHOWN[0]), _SHOWN[1])], pairs))

    summary = f"{len(suspects):,} of {counted(len(pairs) - len(not_judged), 'label')} may be wrong."
    if weak:
        advice = done.more_training(min(steps for _, steps in weak))
        summary = (
            f"{len(not_judged):,} of {counted(len(pairs), 'label')} could not be judged, as the model of "
            f"{counted(len(weak), 'fold')} has learned too little. {advice}"
        ) + (f" Of the others, {len(suspects):,} may be wrong." if len(not_judged) < len(pairs) else "")
    batches, report = _batches([samples[at] for at in order], pairs), folder / "report.html"
    text = _LIST_HEADING + yaml.safe_dump({"data": {"leave_out": suspects}}, allow_unicode=True)
    leave_out = _unless_edited(folder / "leave-out.yaml", text)
    write_atomically(leave_out, text)
    page = render_suspects(summary, batches, rows, encoder.description, str(leave_out), done.warnings)
    write_atomically(report, page)
    return Audit(summary, pairs, batches, str(report), str(leave_out), done.warnings)


def _unless_edited(path: Path, text: str) -> Path:
    """An earlier list may hold hours of someone's review, so another list gets another name."""
    names = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in range(1, 10**6))
    return next(own for own in names if not own.exists() or own.read_bytes() == text.encode())


def _entry(sample: Sample, score: float, finding: str, sources: int) -> dict[str, Any]:
    pair, name = sample.pair, sample.pair.file_name(sources).encode("utf-8", "backslashreplace").decode()
    files = {"image": pair.image, "mask": pair.mask and pair.mask.path, "name": name}
    return files | {"score": score, "finding": finding, "suspect": score >= _SUSPECT}


def _batches(samples: list[Sample], pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    members: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for sample, pair in zip(samples, pairs, strict=True):
        source = sample.pair.slices[0].partition("=")[2]
        members.setdefault((source, posixpath.dirname(sample.pair.name)), []).append(pair)
    batches = []
    for (source, folder), own in members.items():
        findings = Counter(pair["finding"] for pair in own if pair["suspect"])
        counts = {"pairs": len(own), "suspects": findings.total(), "findings": dict(findings.most_common())}
        batches.append({"source": source, "folder": folder, **counts})
    return sorted(batches, key=lambda own: -own["suspects"] / own["pairs"])  # type: ignore[operator]
