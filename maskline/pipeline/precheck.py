"""What the serving folder says of a run before TFX is imported."""

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.evaluation.comparability import can_compare_live, can_compare_reference
from maskline.modules.evaluation.verdict import Verdict
from maskline.modules.files import write_atomically
from maskline.modules.fingerprint import fingerprint
from maskline.modules.report import REPORT_FILE
from maskline.modules.serving.card import read_card
from maskline.modules.serving.releases import live_release, reference_version
from maskline.pipeline.history import History


def settle_early(run_id: str, config: Config, data: Description, history: History) -> bool:
    """Records a run whose model is live or withdrawn, and says so. Refuses data on which none could be compared."""
    workdir, stamp = history.workdir, fingerprint(data.digest, config)
    live = live_release(workdir.serving)
    if live is None:
        return False
    if live.fingerprint == stamp:
        history.note(run_id, status="unchanged", version=live.version, metrics=live.metrics, fingerprint=stamp)
        return True
    if withdrawal := live.withdrawal_of(stamp):
        from maskline.modules.report.page import Outcome, render

        metrics = next((own.metrics for own in history.releases.all() if own.version == withdrawal.version), None)
        verdict = Verdict(fingerprint=stamp, reasons=[withdrawal.explanation], baseline=live.version, metrics=metrics)
        page = render(Outcome(run_id, None, verdict.reasons, trained_in=withdrawal.run_id), verdict, data)
        (workdir.runs / run_id).mkdir()
        write_atomically(workdir.runs / run_id / REPORT_FILE, page)
        history.note(
            run_id, status="rejected", **verdict.model_dump(include={"fingerprint", "reasons", "baseline", "metrics"})
        )
        return True

    can_compare_live(read_card(workdir.model_path(live.version)), live.version, data, config.gate)
    if reference := reference_version(workdir.serving, live, config.gate):
        can_compare_reference(read_card(workdir.model_path(reference)), reference, data, config.gate)
    return False
