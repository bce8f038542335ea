"""TFX's Transform, with one more input: the description, which is unknown when the graph is built."""

import json
import os
from typing import Any

from tensorflow_metadata.proto.v0 import schema_pb2
from tfx.components.transform import executor
from tfx.dsl.components.base.base_beam_component import BaseBeamComponent
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.proto import transform_pb2
from tfx.types import Artifact, BaseChannel, Channel, standard_artifacts
from tfx.types.component_spec import ChannelParameter
from tfx.types.standard_component_specs import TransformSpec
from tfx.utils import io_utils

from maskline.components import tfx_internals
from maskline.components.artifacts import Artifacts, read_description
from maskline.components.record_files import share_records
from maskline.modules.config.model import ModelConfig
from maskline.modules.data.records import BYTES_FEATURES
from maskline.modules.preprocessing.geometry import stored_form


class DescribedTransformSpec(TransformSpec):
    INPUTS = {
        **TransformSpec.INPUTS,
        "description": ChannelParameter(type=standard_artifacts.HyperParameters),
    }


class TransformExecutor(executor.Executor):
    def Do(self, inputs: Artifacts, outputs: Artifacts, properties: dict[str, Any]) -> None:
        description = read_description(inputs["description"][0])
        form = stored_form(description, **json.loads(properties["custom_config"]))
        custom_config = json.dumps(
            {
                "form": form,
                "channels": description.channels,
                "dtype": description.dtype,
                "mask_planes": description.mask_planes,
            }
        )
        with tfx_internals.bounded_batches(), tfx_internals.streamed_records(), tfx_internals.graph_copied_into_place():
            super().Do(
                {**inputs, "schema": [self._with_pixels(inputs["schema"][0], description.channels)]},
                outputs,
                {**properties, "custom_config": custom_config},
            )
        share_records(outputs["transformed_examples"][0].uri, stated_once=("mean", "deviation"))

    def _with_pixels(self, inferred: Artifact, channels: int) -> Artifact:
        """Adds the large features to the inferred schema, since StatisticsGen skips them."""
        schema = io_utils.SchemaReader().read(io_utils.get_only_uri_in_dir(inferred.uri))
        skipped = [
            *((name, schema_pb2.BYTES, 1) for name in BYTES_FEATURES),
            ("moments", schema_pb2.FLOAT, 2 * channels),
        ]
        for name, kind, size in skipped:
            feature = schema.feature.add(name=name, type=kind)
            feature.shape.dim.add(size=size)
            feature.presence.min_fraction = 1
        whole = standard_artifacts.Schema()
        whole.uri = os.path.join(tfx_internals.scratch_folder(self), "schema")
        io_utils.write_pbtxt_file(os.path.join(whole.uri, "schema.pbtxt"), schema)
        return whole


class Transform(BaseBeamComponent):
    SPEC_CLASS = DescribedTransformSpec
    EXECUTOR_SPEC = BeamExecutorSpec(TransformExecutor)

    def __init__(
        self,
        examples: BaseChannel,
        schema: BaseChannel,
        description: BaseChannel,
        model: ModelConfig,
        more_splits: list[str],
    ) -> None:
        spec = DescribedTransformSpec(
            examples=examples,
            schema=schema,
            description=description,
            preprocessing_fn="maskline.modules.preprocessing.transform.preprocessing_fn",
            custom_config=model.model_dump_json(include={"input_size", "patch_size", "scale", "tile_size"}),
            # `test` is left out: the Evaluator sends its images to the served model as they are.
            splits_config=transform_pb2.SplitsConfig(
                analyze=["train"], transform=["train", "validation", *more_splits]
            ),
            disable_statistics=1,
            force_tf_compat_v1=0,
            transform_graph=Channel(standard_artifacts.TransformGraph),
            transformed_examples=Channel(standard_artifacts.Examples),
        )
        super().__init__(spec)
