import re

import pytest

from maskline.modules.config.loading import setting_names
from maskline.modules.data.layouts import all_layouts
from tests.samples import ROOT


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_setting_that_a_page_names_exists(page):
    named = set(re.findall(r"[` ]((?:data|model|train|runtime|gate|cloud)(?:\.[a-z_]+)+)", page.read_text()))
    named -= {"data.yaml", "train.txt"}
    sections = {name.rpartition(".")[0] for name in setting_names()}
    assert named - sections - set(setting_names()) == set()


def test_every_layout_is_drawn():
    drawing = (ROOT / "docs/data.md").read_text().split("```")[1]
    assert set(all_layouts()) <= set(drawing.split())
