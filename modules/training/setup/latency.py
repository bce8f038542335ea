"""Times planned networks before they are trained. Their weights don't bear on that."""

import tensorflow as tf

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.environment import usable_cores
from maskline.modules.exports.card import Card, Normalisation
from maskline.modules.exports.export_file import ExportError
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.inference.latency import BareModel, milliseconds_for
from maskline.modules.inference.runtimes import Network, onnxruntime_network
from maskline.modules.planning.plan import PROTOTYPE_KEYS, SHAPE_KEYS
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.preprocessing.geometry import PADDING, Geometry
from maskline.modules.tasks import task_of


class Stopwatch:
    """In milliseconds, for an image of the data's median size."""

    def __init__(self, data: Description) -> None:
        self._data = data
        self._built: tuple[dict, Network] | None = None  # the last one, which serves for every image size

    def __call__(self, plan: Config) -> float:
        shape = plan.model.model_dump(include=SHAPE_KEYS | PROTOTYPE_KEYS)
        if not self._built or self._built[0] != shape:
            self._built = shape, self._network(plan)
        return milliseconds_for(BareModel(self._card(geometry_of(plan.model)), self._built[1]), self._data.median_size)

    def _card(self, geometry: Geometry) -> Card:
        plain = Normalisation(mean=(0,) * self._data.channels, deviation=(1,) * self._data.channels)
        return Card.describing(self._data, geometry=geometry, normalisation=plain, padding=PADDING, fingerprint="")

    def _network(self, plan: Config) -> Network:
        card = self._card(Geometry(mode="tiles", height=0, width=0))
        network = task_of(card).network(plan.model, card)
        try:
            graph = to_onnx(network, card)
        except ExportError:  # a user's own, whose conversion takes too long to do twice
            function = tf.function(lambda images: network(images, training=False), autograph=False)
            return lambda images: function(images).numpy()
        return onnxruntime_network(graph, usable_cores())
