"""TFX's ImportExampleGen, with an input channel in place of a fixed path."""

from typing import Any

from tfx.components.example_gen.import_example_gen import executor
from tfx.dsl.components.base.base_beam_component import BaseBeamComponent
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.proto import example_gen_pb2
from tfx.types import BaseChannel, Channel, ComponentSpec, artifact_utils, standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import proto_utils

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts
from maskline.components.record_files import share_records


class ImportExampleGenSpec(ComponentSpec):
    PARAMETERS: dict[str, ExecutionParameter] = {}
    INPUTS = {"records": ChannelParameter(type=standard_artifacts.Examples)}
    OUTPUTS = {"examples": ChannelParameter(type=standard_artifacts.Examples)}


class ImportExampleGenExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        names = artifact_utils.decode_split_names(inputs["records"][0].split_names)
        splits = [example_gen_pb2.Input.Split(name=split, pattern=f"Split-{split}/*") for split in names]
        stock_properties = {
            "input_base": inputs["records"][0].uri,
            "input_config": proto_utils.proto_to_json(example_gen_pb2.Input(splits=splits)),
            "output_config": proto_utils.proto_to_json(example_gen_pb2.Output()),
            "output_data_format": example_gen_pb2.FORMAT_TF_EXAMPLE,
            "output_file_format": example_gen_pb2.FORMAT_TFRECORDS_GZIP,
        }
        with tfx_internals.streamed_records():
            super().Do({}, outputs, stock_properties)
        share_records(outputs["examples"][0].uri, copy_of=inputs["records"][0].uri)


class ImportExampleGen(BaseBeamComponent):
    SPEC_CLASS = ImportExampleGenSpec
    EXECUTOR_SPEC = BeamExecutorSpec(ImportExampleGenExecutor)

    def __init__(self, records: BaseChannel) -> None:
        super().__init__(ImportExampleGenSpec(records=records, examples=Channel(standard_artifacts.Examples)))
