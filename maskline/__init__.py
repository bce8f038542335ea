"""Maskline: from a folder of images and masks to a served U-Net."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maskline.components.vertex_training import create_vertex_training
    from maskline.modules.config.loading import load_config
    from maskline.modules.errors import InputError
    from maskline.modules.inference.model import Model
    from maskline.modules.inference.runtimes import Prediction
    from maskline.modules.inference.volumes import VolumePrediction
    from maskline.pipeline.comparison import compare
    from maskline.pipeline.graph import create_pipeline
    from maskline.pipeline.labelling.folds import audit, cross_validate
    from maskline.pipeline.labelling.suggestions import suggest
    from maskline.pipeline.local.runner import run
    from maskline.pipeline.serving import serve
    from maskline.pipeline.tuning import tune
    from maskline.pipeline.workdir import load_model

__all__ = [
    "InputError",
    "Model",
    "Prediction",
    "VolumePrediction",
    "audit",
    "compare",
    "create_pipeline",
    "create_vertex_training",
    "cross_validate",
    "load_config",
    "load_model",
    "run",
    "serve",
    "suggest",
    "tune",
]

# Imported on first use, since TFX alone takes over ten seconds.
_HOMES = {
    "InputError": "maskline.modules.errors",
    "Model": "maskline.modules.inference.model",
    "Prediction": "maskline.modules.inference.runtimes",
    "VolumePrediction": "maskline.modules.inference.volumes",
    "audit": "maskline.pipeline.labelling.folds",
    "compare": "maskline.pipeline.comparison",
    "create_pipeline": "maskline.pipeline.graph",
    "create_vertex_training": "maskline.components.vertex_training",
    "cross_validate": "maskline.pipeline.labelling.folds",
    "load_config": "maskline.modules.config.loading",
    "load_model": "maskline.pipeline.workdir",
    "run": "maskline.pipeline.local.runner",
    "serve": "maskline.pipeline.serving",
    "suggest": "maskline.pipeline.labelling.suggestions",
    "tune": "maskline.pipeline.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'maskline' has no attribute {name!r}")
    try:
        return getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        raise import_module("maskline.modules.errors").lacking(error) or error from None
