"""A network that is ready for its next step. None of this needs the records, so it can precede them."""

from dataclasses import dataclass

from maskline.modules.training.distribution.team import StepRunner, Team
from maskline.modules.training.initial_weights import load_encoder, load_initial_weights
from maskline.modules.training.job import Job
from maskline.modules.training.learner import Learner
from maskline.modules.training.step import make_step

_RESTS_ON = ("plan", "description", "encoder_weights", "folder")


@dataclass(frozen=True)
class Start:
    job: Job
    team: Team
    learner: Learner
    run_steps: StepRunner
    resumed: bool
    note: str | None  # for the user, on where the weights come from

    def fits(self, job: Job) -> bool:
        return all(getattr(self.job, name) == getattr(job, name) for name in _RESTS_ON)


def prepare(job: Job, team: Team) -> Start:
    """Writes nothing."""
    learner, note = Learner(job, team), None
    resumed = learner.restore()
    if not resumed and (initial := job.plan.train.initial_weights):
        note = load_initial_weights(learner.network, initial, job.description.class_names)
    elif not resumed and job.encoder_weights:
        load_encoder(learner.network, job.encoder_weights, job.plan.model)
    run_steps = team.step_runner(make_step(learner.network, learner.optimiser, job))
    return Start(job, team, learner, run_steps, resumed, note)


def rehearse(start: Start) -> Start:
    """Has TensorFlow trace and optimise the step, by taking one on blank images, and then undoes it."""
    if start.team.replicas == 1:
        before = [(variable, variable.numpy()) for variable in start.learner.optimiser.variables.values()]
        start.run_steps(start.team.blank_batches(), [0.0], 0, 1.0)
        for variable, values in before:
            variable.assign(values)
    return start
