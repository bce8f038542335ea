"""What the loop needs of a strategy: its devices, batches for them, and a way to agree."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from maskline.modules.errors import InputError
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import STRATEGIES, strategy_name
from maskline.modules.training.input.batches import Samples, Share, training_batches, training_records
from maskline.modules.training.input.records import Records
from maskline.modules.training.job import Job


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
        self.clock = tf.timestamp
        if self.accelerated and not job.plan.train.time_budget and job.plan.train.input.deterministic:
            tf.config.experimental.enable_op_determinism()  # the CPU's kernels repeat without it
            self.clock = lambda: tf.constant(0, tf.float64)  # which forbids reading the time

        self.coordinator = None
        workers = self.members
        if self.name == "parameter_server":
            self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)
            workers = len(cluster.addresses) - cluster.parameter_servers - 1
        self.share = Share(rank, workers, self.strategy.num_replicas_in_sync // self.members)
        self.replicas = workers * self.share.devices
        if job.batch_size < self.replicas or (self.name == "tpu" and job.batch_size % self.replicas):
            raise InputError(
                f"train.batch_size is {job.batch_size}, which can't be shared among {self.replicas} devices.\n"
                f"Make it a multiple of {self.replicas}."
            )
        self._sum = tf.function(self._sum_over_members, autograph=False)

    @cached_property
    def records(self) -> Records:
        return training_records(self._job, replace(self.share, workers=self.members))

    def batches(self, records: Samples, step: int, attempt: int) -> Any:
        def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            share = self.share
            if self.coordinator:
                share = replace(share, worker=tf.distribute.coordinator.experimental_get_current_worker_index())
            elif self.name == "tpu":  # a pod has a pipeline for each host
                hosts = context.num_input_pipelines
                share = Share(context.input_pipeline_id, hosts, self.replicas // hosts)
            return training_batches(self._job, records, share, step, attempt)

        if self.coordinator:
            distribute = tf.function(lambda: self.strategy.distribute_datasets_from_function(dataset), autograph=False)
            return iter(self.coordinator.create_per_worker_dataset(distribute))
        iterator = iter(self.strategy.distribute_datasets_from_function(dataset))
        if self._iterators is not None:
            self._iterators.append(iterator)
        return iterator

    def add_up(self, values: np.ndarray) -> np.ndarray:
        """The sum over the members, which must all call this."""
        values = values.astype(np.float64)
        return values if self.members == 1 else self._sum(tf.constant(values)).numpy() / self.share.devices

    def meet(self) -> None:
        self.add_up(np.zeros(1))

    def _sum_over_members(self, values: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("sum", self.strategy.run(tf.identity, (values,)), axis=None)
