"""Ingest: users' files to canonical records, as a Beam job."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import apache_beam as beam
from tfx.dsl.components.base.base_beam_component import BaseBeamComponent
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.types import Channel, ComponentSpec, artifact_utils, standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.types.experimental.simple_artifacts import Dataset

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts, read_description
from maskline.components.record_files import share_records, write_records
from maskline.modules import events, methods
from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding.images import conform
from maskline.modules.data.decoding.pair_facts import Facts, inspect
from maskline.modules.data.description import DESCRIPTION_FILE
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.statistics import Appearance, appearance_of, usual_ranges
from maskline.modules.data.survey.aggregation import aggregate
from maskline.modules.data.survey.check import FactsCache
from maskline.modules.data.survey.discovery import FoundSource, discovered_for_workers
from maskline.modules.data.survey.inventory import (
    FINDINGS_FILE,
    INVENTORY_FILE,
    SKETCHES_FILE,
    UNLABELLED_FILE,
    Findings,
    inventory_lines,
    read_inventory,
    sketch_lines,
    unlabelled_lines,
)
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.data.survey.splits import DataHistory
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.errors import InputError
from maskline.modules.releases.data_history import data_history, remember_sketches, remember_test_pictures
from maskline.modules.training.input.records import serialise
from maskline.modules.training.setup.mask_counts import MaskCounts, count_mask, sum_mask_counts, with_shapes

_BATCH = 64  # pairs that a Beam worker spreads over its threads


class IngestSpec(ComponentSpec):
    PARAMETERS = {
        "settings": ExecutionParameter(type=str),
        # TFX's cache sees neither file content nor a change of method, so they are parameters.
        "data_digest": ExecutionParameter(type=str, optional=True),
        "method": ExecutionParameter(type=int),
        "serving": ExecutionParameter(type=str),  # earlier releases bear on the splits and the classes
        "known_facts": ExecutionParameter(type=str, optional=True),  # a local file that saves a decoding
        "shared_folder": ExecutionParameter(type=str, optional=True),  # only if Beam's workers are on other machines
    }
    INPUTS: dict[str, ChannelParameter] = {}
    OUTPUTS = {
        "records": ChannelParameter(type=standard_artifacts.Examples),
        # Of this type so that the stock Trainer can take it as an input.
        "description": ChannelParameter(type=standard_artifacts.HyperParameters),
        "inventory": ChannelParameter(type=Dataset),
    }


def _aggregate(
    findings: list[tuple[int, Any]], sources: list[FoundSource], config: DataConfig, history: DataHistory
) -> Survey:
    survey = aggregate(sources, [finding for _, finding in sorted(findings, key=lambda item: item[0])], config, history)
    survey.require_sound()
    return survey


def _mixed(survey: Survey) -> list[Sample]:
    """Mixes the samples. Files come sorted by folder and name, which no shuffle buffer could undo in a large set."""
    return sorted((*survey.samples, *survey.unlabelled), key=lambda sample: sample.facts.image_digest)


def _threads() -> int:
    return min(usable_cores(), 4)  # the interpreter's lock leaves nothing for more


def _inspect(batch: list[tuple[int, Pair, Facts | None]]) -> Iterator[tuple[int, Any]]:
    return in_threads(lambda item: (item[0], item[2] or inspect(item[1])), batch, _threads())


def _encode(batch: list[Sample], encoder: RecordMaker) -> Iterator[Any]:
    def outputs_of(sample: Sample) -> list[beam.pvalue.TaggedOutput]:
        (image, mask), data = encoder.read_labels(sample), encoder.description
        outputs: dict[str, Any] = {sample.split: serialise(encoder.record_of(sample, image, mask))}
        if sample.split in ("train", "validation"):
            pixels = conform(image, data.channels, data.dtype)
            outputs["appearance"] = appearance_of(lambda top, bottom: pixels[top:bottom], len(pixels))
        if sample.split == "train":
            outputs["counts"] = count_mask(mask, data)
        return [beam.pvalue.TaggedOutput(*output) for output in outputs.items()]

    for outputs in in_threads(outputs_of, batch, _threads()):
        yield from outputs


def _describe(counts: MaskCounts, encoder: RecordMaker, appearances: list[Appearance]) -> str:
    data = with_shapes(encoder.description, counts)
    return data.model_copy(update={"appearance": usual_ranges(appearances)}).model_dump_json()


class IngestExecutor(BaseBeamExecutor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        config = DataConfig.model_validate_json(properties["settings"])
        # With a digest, a launcher has fetched the data already, and has told the user.
        listener = events.Warnings(events.ignore if properties.get("data_digest") else events.relay)
        history = data_history(Path(properties["serving"]).parent)
        with discovered_for_workers(config, properties.get("shared_folder"), listener, history.slicing) as sources:
            self._ingest(sources, listener.texts, config, history, outputs, properties)

    def _ingest(
        self,
        sources: list[FoundSource],
        download_warnings: list[str],
        config: DataConfig,
        history: DataHistory,
        outputs: Artifacts,
        properties: dict[str, Any],
    ) -> None:
        records, description, inventory = (outputs[key][0] for key in ("records", "description", "inventory"))
        records.split_names = artifact_utils.encode_split_names(list(config.record_splits))
        workdir = Path(properties["serving"]).parent
        pairs = [pair for source in sources for pair in source.found.pairs]
        known = FactsCache(Path(properties.get("known_facts") or os.devnull))

        with tfx_internals.beam_pipeline(self) as pipeline:
            survey = (
                pipeline
                | "Pairs" >> beam.Create([(index, pair, known.of(pair)) for index, pair in enumerate(pairs)])
                | "Batch pairs" >> beam.BatchElements(_BATCH, _BATCH)
                | "Inspect" >> beam.FlatMap(_inspect)
                | "Gather" >> beam.combiners.ToList()  # a few hundred bytes for each pair, and no pixels
                | "Aggregate" >> beam.Map(_aggregate, sources, config, history)
            )
            lists = {INVENTORY_FILE: inventory_lines, SKETCHES_FILE: sketch_lines}
            for name, lines_of in (lists | ({UNLABELLED_FILE: unlabelled_lines} if config.unlabelled else {})).items():
                lines = survey | f"List {name}" >> beam.FlatMap(lines_of)
                lines | f"Write {name}" >> beam.io.WriteToText(
                    os.path.join(inventory.uri, name), shard_name_template=""
                )
            (
                survey
                | "Findings" >> beam.Map(lambda found: Findings.of(found, download_warnings).as_json())
                | "Write findings"
                >> beam.io.WriteToText(os.path.join(inventory.uri, FINDINGS_FILE), shard_name_template="")
            )
            encoder = beam.pvalue.AsSingleton(survey | "Encoder" >> beam.Map(RecordMaker.of))
            encoded = (
                survey
                | "Samples" >> beam.FlatMap(_mixed)
                | "Spread" >> beam.Reshuffle()
                | "Batch samples" >> beam.BatchElements(_BATCH, _BATCH)
                | "Encode" >> beam.FlatMap(_encode, encoder).with_outputs(*config.record_splits, "counts", "appearance")
            )
            for split in config.record_splits:
                folder = artifact_utils.get_split_uri([records], split)
                encoded[split] | f"Write {split}" >> write_records(os.path.join(folder, "records"))
            (
                encoded["counts"]
                | "Add counts" >> beam.CombineGlobally(sum_mask_counts).without_defaults()
                | "Describe" >> beam.Map(_describe, encoder, beam.pvalue.AsList(encoded["appearance"]))
                | "Write description"
                >> beam.io.WriteToText(os.path.join(description.uri, DESCRIPTION_FILE), shard_name_template="")
            )

        share_records(records.uri)
        digest = read_description(description).digest
        if properties.get("data_digest") not in (None, digest):  # or the cache would file it wrongly
            raise InputError(
                "The data, or the live model, changed while the data was being read.\nRun the command again."
            )
        tested = [entry["image"] for entry in read_inventory(Path(inventory.uri)) if entry["split"] == "test"]
        remember_test_pictures(map(bytes.fromhex, tested), workdir)
        remember_sketches(Path(inventory.uri, SKETCHES_FILE).read_text().split(), workdir)
        for artifact in (records, description, inventory):
            artifact.set_string_custom_property("data_digest", digest)


class Ingest(BaseBeamComponent):
    SPEC_CLASS = IngestSpec
    EXECUTOR_SPEC = BeamExecutorSpec(IngestExecutor)

    def __init__(
        self,
        config: DataConfig,
        data_digest: str | None,
        serving: str,
        known_facts: str | None,
        shared_folder: str | None,
    ) -> None:
        spec = IngestSpec(
            settings=config.model_dump_json(exclude_defaults=True),
            data_digest=data_digest,
            method=methods.READING,
            serving=serving,
            known_facts=known_facts,
            shared_folder=shared_folder,
            records=Channel(standard_artifacts.Examples),
            description=Channel(standard_artifacts.HyperParameters),
            inventory=Channel(Dataset),
        )
        super().__init__(spec)
