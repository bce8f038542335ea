"""What the loop needs of a strategy: batches, a way to run steps, and a way to agree."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from maskline.modules.errors import InputError
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import STRATEGIES, strategy_name
from maskline.modules.training.inputs import Share, training_batches, training_records
from maskline.modules.training.job import Job
from maskline.modules.training.records import Records
from maskline.modules.training.step import ReplicaStep

# (batches, a rate for each step, steps so far, loss scale) -> the mean loss, whether float16 overflowed,
# and the seconds spent waiting for input
StepRunner = Callable[[Any, list[float], int, float], tuple[float, bool, float]]


class Team:
    def __init__(self, job: Job, cluster: Cluster, rank: int, iterators: list[Any] | None = None) -> None:
        """`iterators`, if given, collects the input iterators, and so keeps them alive."""
        self._iterators = iterators
        self._job, runtime = job, job.plan.runtime
        self.name = strategy_name(runtime, cluster)
        self.strategy = STRATEGIES[self.name](runtime)
        self.rank, self.is_chief = rank, rank == 0
        self.members = len(cluster.addresses) if self.name == "multi_worker" else 1  # those that run the loop
        self.accelerated = self.name == "tpu" or bool(tf.config.list_logical_devices("GPU"))
        self._clock = tf.timestamp
        if self.accelerated and not job.plan.train.time_budget and job.plan.train.input.deterministic:
            tf.config.experimental.enable_op_determinism()  # the CPU's kernels repeat without it
            self._clock = lambda: tf.constant(0, tf.float64)  # which forbids reading the time

        self._coordinator = None
        workers = self.members
        if self.name == "parameter_server":
            self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)
            workers = len(cluster.addresses) - cluster.parameter_servers - 1
        self._share = Share(rank, workers, self.strategy.num_replicas_in_sync // self.members)
        self.replicas = workers * self._share.devices
        if job.batch_size < self.replicas or (self.name == "tpu" and job.batch_size % self.replicas):
            raise InputError(
                f"train.batch_size is {job.batch_size}, which can't be shared among {self.replicas} devices.\n"
                f"Make it a multiple of {self.replicas}."
            )
        self._sum = tf.function(self._sum_over_members, autograph=False)

    def for_job(self, job: Job) -> "Team":
        """The one that its draft has become."""
        self._job = job
        return self

    @cached_property
    def records(self) -> Records:
        return training_records(self._job, replace(self._share, workers=self.members))

    def blank_batches(self) -> Any:
        """Of the same types and shapes as a lone replica's, so that one graph serves both."""
        shape = (self._job.batch_size, *self._job.window)
        batch = tf.zeros((*shape, self._job.description.channels)), tf.zeros(shape, tf.int32)
        return self._iterator(lambda _: tf.data.Dataset.from_tensors(batch).repeat())

    def batches(self, step: int, attempt: int) -> Any:
        records = self.records  # now, as `dataset` may be traced

        def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            share = self._share
            if self._coordinator:
                share = replace(share, worker=tf.distribute.coordinator.experimental_get_current_worker_index())
            elif self.name == "tpu":  # a pod has a pipeline for each host
                hosts = context.num_input_pipelines
                share = Share(context.input_pipeline_id, hosts, self.replicas // hosts)
            return training_batches(self._job, records, share, step, attempt)

        if self._coordinator:
            distribute = tf.function(lambda: self.strategy.distribute_datasets_from_function(dataset), autograph=False)
            return iter(self._coordinator.create_per_worker_dataset(distribute))
        return self._iterator(dataset)

    def _iterator(self, dataset: Callable[[tf.distribute.InputContext], tf.data.Dataset]) -> Any:
        iterator = iter(self.strategy.distribute_datasets_from_function(dataset))
        if self._iterators is not None:
            self._iterators.append(iterator)
        return iterator

    def step_runner(self, replica_step: ReplicaStep) -> StepRunner:
        if self._job.plan.runtime.xla and self.replicas == 1:
            replica_step = tf.function(replica_step, jit_compile=True, autograph=False)
        elif self._job.plan.runtime.xla:  # exchanges between replicas can't be compiled, so XLA takes what lies between
            tf.config.optimizer.set_jit("autoclustering")

        def after(waited: tf.Tensor, images: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([waited]):  # or the clock may be read only once the step is over
                images = tf.identity(images)
            return replica_step(images, *others)

        @tf.function(autograph=False)
        def one_step(batches: Any, scalars: tf.Tensor) -> tf.Tensor:
            asked = self._clock()
            with tf.control_dependencies([asked]):
                batch = next(batches)
            with tf.control_dependencies(tf.nest.flatten(self.strategy.experimental_local_results(batch))):
                waited = tf.cast(self._clock() - asked, tf.float32)
            results = self.strategy.run(after, (waited, *batch, *tf.unstack(scalars)))
            # The results are the same on every replica.
            return tf.concat([self.strategy.experimental_local_results(results)[0], [waited]], 0)

        def run(batches: Any, rates: list[float], step: int, scale: float) -> tuple[float, bool, float]:
            scalars = [tf.constant([rate, step + ahead + 1, scale], tf.float32) for ahead, rate in enumerate(rates)]
            if self._coordinator:  # a step is then one update for each worker, from its share of the batch
                pending = [
                    self._coordinator.schedule(one_step, (batches, own))
                    for own in scalars
                    for _ in range(self._share.workers)
                ]
                self._coordinator.join()
                results = self._coordinator.fetch(pending)
            else:
                results = [one_step(batches, own) for own in scalars]
            loss, updated, waited = np.mean(results, axis=0)
            return float(loss), bool(updated < 1), float(waited) * len(rates)

        return run

    def add_up(self, values: np.ndarray) -> np.ndarray:
        """The sum over the members, which must all call this."""
        values = values.astype(np.float64)
        return values if self.members == 1 else self._sum(tf.constant(values)).numpy() / self._share.devices

    def meet(self) -> None:
        self.add_up(np.zeros(1))

    def _sum_over_members(self, values: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("sum", self.strategy.run(tf.identity, (values,)), axis=None)
