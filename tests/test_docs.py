import re
import shlex

import click
import pytest

from maskline import load_config
from maskline.modules.config.loading import setting_names
from maskline.modules.data.layouts import all_layouts
from maskline.pipeline.cli.main import maskline
from scripts.settings_reference import page as settings_page
from tests.samples import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_every_setting_that_a_page_names_exists(page):
    named = set(
        re.findall(r"[` ]((?:data|model|train|runtime|gate|export|cloud)(?:\.[a-z_][a-z_0-9]*)+)", page.read_text())
    )
    named -= {"data.yaml", "train.txt", "model.onnx", "model.tflite", "cloud.json"}
    sections = {name.rpartition(".")[0] for name in setting_names()}
    assert named - sections - set(setting_names()) == set()


def test_the_settings_reference_is_current_and_whole():
    text = (ROOT / "docs/settings.md").read_text()
    assert text == settings_page(), "run `make docs`"
    assert not re.findall(r"^\| `[^|]*\|  \||\|  \|$", text, re.MULTILINE)  # each has a type and a meaning


def commands_in(text):
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if "maskline" in words:
                yield words[words.index("maskline") + 1 :]


def test_every_command_in_an_example_parses_and_its_settings_load():
    commands = [words for page in PAGES for words in commands_in(page.read_text())]
    assert len(commands) > 20
    for name, *words in commands:
        load_config(overrides=maskline.commands[name].make_context(name, words).params["overrides"])


@each_page
def test_every_command_and_option_in_the_prose_exists(page):
    prose = re.sub(r"(?s)```python.*?```", "", page.read_text())
    for name, rest in re.findall(r"`maskline ([a-z][a-z-]*)([^`]*)`", prose):
        options = {word for option in maskline.commands[name].params for word in option.opts}
        assert set(re.findall(r"(?<!\S)--[a-z-]+", rest)) <= options | {"--help"}


def test_every_command_and_option_is_documented():
    table, text = (ROOT / "docs/commands.md").read_text(), "".join(page.read_text() for page in PAGES)
    assert [name for name in maskline.commands if not re.search(rf"`{name}[ `]", table)] == []
    options = {
        param.opts[0]
        for command in maskline.commands.values()
        for param in command.params
        if isinstance(param, click.Option)
    }
    assert [name for name in options if not re.search(rf"{name}(?![a-z-])", text)] == []


@each_page
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], target


@each_page
def test_every_source_file_that_a_page_names_exists(page):
    named = re.findall(r"`((?:pipeline|components|modules|tests|scripts|benchmarks)/[\w/.]*)`", page.read_text())
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_layout_is_drawn():
    drawing = (ROOT / "docs/data.md").read_text().split("```")[1]
    assert set(all_layouts()) <= set(drawing.split())
