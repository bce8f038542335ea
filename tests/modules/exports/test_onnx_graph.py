import numpy as np
import onnx
import onnxruntime
import pytest

from maskline.modules.exports.onnx_graph import to_onnx
from tests.exports import TILES, card_for, random_network
from tests.modules.models.test_networks import VARIANTS
from tests.samples import photo

MORE = [{"encoder": "resnet50", "depth": None, "encoder_stages": 2, "output_stride": 2, "activation": "prelu"}]


@pytest.mark.parametrize(
    "options",
    [own for own in VARIANTS + MORE if "initialiser" not in own],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_network_gives_the_same_logits_at_any_size(options):
    network = random_network(**options | {"dropout": 0.0})
    graph = to_onnx(network, card_for(geometry=TILES))
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(graph)
    for size in ((32, 32), (17, 35)):
        images = np.stack([photo(number, size) for number in range(2)]).astype(np.float32)
        expected = network((images - 128.5) / 10).numpy()
        assert expected[..., 1].std() > 1e-3
        actual = session.run(["logits"], {"image": images})[0]
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
