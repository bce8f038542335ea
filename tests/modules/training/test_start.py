"""A worker that got ready before the records were there."""

from functools import cache
from unittest import mock

import pytest

from maskline.modules.events import ignore
from maskline.modules.training import step
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.team import Team
from maskline.modules.training.loop import train
from maskline.modules.training.start import prepare, rehearse
from maskline.modules.training.validation import Validator
from maskline.modules.training.watchers import Watchers
from tests.jobs import TINY, final_weights, job_in, largest_difference, train_here

PATCHES = [setting.replace("input_size=16x24", "patch_size=16") for setting in TINY]


def draft_of(job):
    return job.model_copy(update={"train_files": (), "validation_files": (), "export_folder": ""})


@pytest.mark.parametrize("base", [TINY, PATCHES], ids=["whole", "patches"])
def test_a_rehearsal_changes_no_weight_and_is_the_only_tracing(tmp_path, base):
    settings = ("model.dropout=0.2", "train.average_decay=0.9")
    plain, job = (job_in(tmp_path / name, *settings, base=base) for name in ("plain", "early"))
    train_here(plain)

    with mock.patch.object(step, "_all_finite", wraps=step._all_finite) as traced:
        start = rehearse(prepare(draft_of(job), Team(draft_of(job), Cluster(), 0)))
        assert (traced.call_count, start.fits(job)) == (1, True)
        assert not list((tmp_path / "early").rglob("*.npz"))
        team = start.team.for_job(job)
        train(job, start, cache(lambda: Validator(job, team.records)), Watchers(job, False), ignore, lambda: False)
    assert traced.call_count == 1
    assert largest_difference(final_weights(plain), final_weights(job)) == 0


def test_a_draft_with_another_plan_does_not_fit(tmp_path):
    job = job_in(tmp_path)
    start = prepare(draft_of(job), Team(draft_of(job), Cluster(), 0))
    train = job.plan.train.model_copy(update={"initial_weights": "serving/2"})
    assert not start.fits(job.model_copy(update={"plan": job.plan.model_copy(update={"train": train})}))
