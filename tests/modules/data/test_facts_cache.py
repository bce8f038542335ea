import numpy as np

from maskline.modules.data.decoding.masks import MaskFile
from maskline.modules.data.decoding.pair_facts import inspect
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.survey.check import FactsCache
from tests.samples import photo, save, write_pairs


def test_only_pairs_of_new_content_are_decoded_and_the_findings_are_the_same(tmp_path):
    pairs = [
        Pair(name, f"{tmp_path}/images/{name}.png", MaskFile(f"{tmp_path}/masks/{name}.png"))
        for name in write_pairs(tmp_path, count=4)
    ]
    file = tmp_path / "known"

    def decoded(meanwhile=lambda: None):
        known, names = FactsCache(file), []

        def inspect_all(new):
            names.extend(pair.name for pair in new)
            meanwhile()
            return map(inspect, new)

        assert known.findings(pairs, inspect_all) == list(map(inspect, pairs))
        save(file, known.as_text())
        return names

    assert len(decoded()) == 4 and decoded() == []
    save(pairs[1].mask.path, np.zeros((32, 40), np.uint8))
    save(pairs[2].image, b"damaged")
    assert decoded() == ["part1", "part2"] and decoded() == ["part2"]

    save(pairs[2].image, photo("first"))
    decoded(meanwhile=lambda: save(pairs[2].image, photo("second")))
    save(pairs[2].image, photo("first"))
    assert decoded() == ["part2"]

    save(file, file.read_text().replace("[32, 40,", "[33, 40,"))
    assert len(decoded()) == 4
