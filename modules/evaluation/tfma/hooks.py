"""What TFX's Evaluator looks for by name. TFX reloads this module, so it holds no classes and no state."""

from typing import Any

from tensorflow_model_analysis.extractors.extractor import Extractor
from tensorflow_model_analysis.extractors.slice_key_extractor import SliceKeyExtractor
from tensorflow_model_analysis.proto import config_pb2

from maskline.modules.evaluation.metrics import BASELINE, CANDIDATE
from maskline.modules.evaluation.tfma.extractor import count_images
from maskline.modules.evaluation.tfma.metric import settings_in


def custom_extractors(eval_shared_model: Any, eval_config: config_pb2.EvalConfig, **_: Any) -> list[Extractor]:
    models = eval_shared_model if isinstance(eval_shared_model, list) else [eval_shared_model]
    # TFMA blanks the name of a lone model.
    paths = {BASELINE if model.is_baseline else CANDIDATE: model.model_path for model in models}
    settings = settings_in(eval_config)
    return [
        Extractor("CountImages", count_images(paths | settings.references, settings)),
        SliceKeyExtractor(eval_config=eval_config, materialize=False),
    ]
