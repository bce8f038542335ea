import base64
import html
import io
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import ClassInfo
from maskline.modules.data.overlays import class_colours
from maskline.modules.report.galleries import Row, choose_images, draw_galleries, draw_panels
from maskline.modules.report.page import Outcome, charts_of, describe_decisions, render, slices_by_key
from maskline.modules.report.views import render_suspects
from maskline.modules.tasks.counts import Predicted
from tests.evaluations import DATA, evaluate, parts, sloppy
from tests.exports import card_for
from tests.samples import photo, save

NAMES = ("background", "<script>alert(1)</script>", "=1+1")
FILE = '"><img src=x onerror=alert(2)>' + "long" * 30
LOG = [{"kind": "train", "step": step, "loss": 2 / step} for step in range(1, 900)]
LOG += [{"kind": "validation", "step": 899, "loss": 0.1, "miou": 0.8}]


def blind_at_night(part):
    return part.mask * (part.number % 5 < 4)


@pytest.fixture(scope="module")
def page():
    data = DATA.model_copy(update={"classes": [ClassInfo(name=name, value=at) for at, name in enumerate(NAMES)]})
    images = list(parts())
    for part in images:
        part.file, part.picture = f"{FILE}{part.number}", f"p{part.number}"
        part.slices = [name.replace("night", "</table><b>night") for name in part.slices]
        part.labels, part.raster = part.mask, lambda: Raster(photo(0, (64, 96)))
    found = evaluate(blind_at_night, images, data, baseline=sloppy)
    models = [
        SimpleNamespace(of=lambda part, predict=predict: Predicted(predict(part)))
        for predict in (blind_at_night, sloppy)
    ]
    verdict = found.verdict.model_copy(update={"provenance": {"config": {"data": {"classes": list(NAMES)}}}})
    galleries = draw_galleries(found.results, images, models, data)
    return render(Outcome("r1", None, verdict.reasons), verdict, data, [("a=1", f"{NAMES[1]} is thin")], LOG, galleries)


def test_names_stay_text_and_the_page_needs_no_other_file(page):
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), text.append
    parser.feed(page)
    assert not {"script", "b"} & {tag for tag, _ in tags}
    attributes = [attribute for _, attributes in tags for attribute in attributes]
    assert not [name for name, _ in attributes if name.startswith("on")]
    assert {value[:5] for name, value in attributes if name in ("src", "href")} == {"data:"}
    assert all(name in "".join(text) for name in (*NAMES, FILE))
    sections = [value for name, value in attributes if name == "id"]
    assert sections[0] == "verdict" and sections.index("worst") < sections.index("regions")
    assert {
        "regions",
        "scores",
        "slices",
        "confusion",
        "training",
        "data",
        "plan",
        "worst",
        "regressions",
        "mistakes",
    } <= set(sections)


def test_slices_are_in_counting_order():
    sizes = [f"image_size={size}" for size in ("1-256", "257-512", "1025-2048")]
    lines = ["line=9", "line=10", "line=a²", "line=b"]
    slices = {name: {"confusion_matrix": [[at]]} for at, name in enumerate(sorted(sizes + lines))}
    assert slices_by_key({"slices": slices}) == {"line": lines, "image_size": sizes}


@pytest.mark.engines
@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (375, "dark")])
def test_in_chromium_the_verdict_comes_first_and_nothing_overflows_or_runs(page, tmp_path, width, theme):
    from playwright.sync_api import sync_playwright

    address, events = save(tmp_path / "report.html", page).as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": width, "height": 700}, offline=True, color_scheme=theme)
        for kind in ("dialog", "console", "pageerror"):
            tab.on(kind, lambda event: events.append(event))
        tab.on("request", lambda request: request.url == address or events.append(request.url))
        tab.goto(address)
        tab.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")
        is_white = tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
        assert is_white == (theme == "light")
        assert "Rejected" in tab.inner_text("h1")
        assert tab.locator("#verdict li").first.bounding_box()["y"] < 200
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 48 and all(widths)
        assert NAMES[1] in tab.inner_text("#scores") and FILE in tab.inner_text("#worst")
        browser.close()
    assert events == []


def test_the_galleries_hold_the_worst_the_regressions_and_a_missing_label():
    images = list(parts())
    true = {part.number: part.mask.copy() for part in images}
    images[2].mask[:] = 0  # its labels were forgotten

    def candidate(part):
        return true[part.number] * (part.number != 7)

    results = evaluate(candidate, images, baseline=lambda part: true[part.number]).results
    files = {
        name: [results.images[at]["file"] for at in places] for name, places in choose_images(results, DATA).items()
    }
    assert files == {"worst": ["part2.png", "part7.png"], "regressions": ["part7.png"], "mistakes": ["part2.png"]}


@pytest.mark.parametrize(("size", "detail"), [((1, 1), False), ((900, 1200), True)])
def test_a_small_mistake_in_a_large_image_of_any_depth_is_shown_up_close(size, detail):
    truth = np.zeros(size, np.uint8)
    truth[-4:, -4:] = 1
    panels, zoomed = draw_panels(np.ones((*size, 6), np.uint16), truth, [Predicted(0 * truth)], DATA)
    assert bool(zoomed) == detail and panels[0] == panels[2] != panels[1]


def test_steps_that_were_taken_again_are_drawn_once():
    log = [
        {"kind": "train", "step": step, "loss": loss} for step, loss in ((1, 4), (2, 90), (3, np.nan), (2, 2), (4, 1))
    ]
    (chart,) = charts_of(log)
    assert (chart.top, chart.lines) == (4, {"train": [(0.25, 1), (0.5, 0.5), (1, 0.25)]})


@pytest.mark.parametrize("side", [200, 256, 1500, 4000])
@pytest.mark.parametrize("shade", [20, 240])
def test_a_hairline_is_drawn_unbroken_and_in_its_full_colour(side, shade):
    truth = np.zeros((side, side), np.uint8)
    truth[side // 3] = 1
    panels, _ = draw_panels(np.full((side, side, 1), shade, np.uint8), truth, [Predicted(truth)], DATA)
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(panels[1].partition(",")[2]))), int)
    coloured = np.abs(picture - class_colours(3, 0)[1]).max(-1) < 40
    assert set(coloured.sum(axis=0)) <= {2, 3, 4}


def test_one_validation_is_a_figure_and_no_curve(page):
    training = page[page.index('id="training"') : page.index('id="data"')]
    assert training.count("<svg") == 1 and "0.800</span> on the validation images" in training
    twice = [*LOG, {"kind": "validation", "step": 900, "loss": 0.1, "miou": 0.9}]
    assert not any(chart.lone_values for chart in charts_of(twice))


def test_the_audit_keeps_suspects_apart_and_quotes_its_command():
    rows = [Row(name, "", [], None) for name in ("wrong.png", "sound.png")]
    batches = [{"source": "s", "folder": ".", "suspects": 1, "pairs": 2, "findings": {}}]
    page = render_suspects("", batches, rows, DATA, "my work/leave-out.yaml", [])
    assert page.index("wrong.png") < page.index("Not suspected") < page.index("sound.png")
    assert "--config 'my work/leave-out.yaml'" in html.unescape(page)


def test_a_check_on_too_few_images_is_not_called_passed():
    verdict = evaluate(sloppy, list(parts())[:4], baseline=sloppy).verdict
    page = render(Outcome("r1", 2, []), verdict, DATA)
    unjudged = [check for check in verdict.checks if check.against and check.measure in "".join(verdict.not_judged)]
    assert unjudged and page.count(">not judged<") == len(unjudged)


def test_it_says_what_decides_the_masks_and_that_weights_were_reused():
    card = card_for(thresholds={"crack": 0.3}, min_region={"crack": 16}, min_score=2.5)
    assert describe_decisions(card, is_reused=True) == [
        "In its masks, crack needs a probability of 0.3, a region of crack needs 16 pixels, a part needs a score of "
        "2.5 to be flagged.",
        "Nothing was trained: it has the weights of an earlier run.",
    ]
