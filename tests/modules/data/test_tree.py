import cProfile
import itertools
import pstats
from pathlib import Path

import pytest

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import folders, manifest
from maskline.modules.data.sources.tree import Tree
from maskline.modules.inference.batch.jobs import plan_jobs
from tests.samples import messages, photo, save, survey_of, write_pairs


def link(root, links):
    for name, target in links.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(root / target)


@pytest.mark.parametrize(
    "links",
    [
        {"a/next": "b", "b/next": "a"},
        {"0 latest": "a"},
        {"a/more masks": "a/masks"},
        {"a/images/other": "a/masks", "a/masks/other": "a/images"},
        {"a/up": ".."},
        {"a/itself": "a/itself"},
        {f"d{one}/to{other}": f"d{other}" for one, other in itertools.permutations(range(12), 2)} | {"d0/a": "a"},
        {f"d{level}/{side}": f"d{level + 1}" for level in range(40) for side in "lr"} | {"d40/a": "a"},
    ],
    ids=["loop", "again", "masks again", "crossed", "above the data", "itself", "all to all", "doubling"],
)
def test_links_give_each_pair_once_under_its_own_name(tmp_path, links):
    root = tmp_path / "data"
    write_pairs(tmp_path / "not the data", prefix="other")
    for part in "ab":
        write_pairs(root / part, prefix=part)
    plain = survey_of(root).require_sound()
    images = Tree(root).images_in("")
    link(root, links)
    assert survey_of(root).require_sound() == plain
    assert [job.image for job in plan_jobs([str(root)], tmp_path / "out")] == [root / image for image in images]


def test_a_folder_outside_is_read_through_the_first_link_to_it(tmp_path):
    write_pairs(tmp_path / "store")
    link(tmp_path / "data", {"a": "../store", "b": "../store"})
    names = [sample.pair.name for sample in survey_of(tmp_path / "data").samples]
    assert names == [f"images/part{number}.png" for number in range(8)]


def test_a_link_may_give_a_folder_the_name_that_a_layout_needs(tmp_path):
    for number in range(4):
        save(tmp_path / f"JPEGImages/{number}.png", photo(number))
        save(tmp_path / f"labels/{number}.txt", "0 0.1 0.1 0.8 0.1 0.5 0.9")
    link(tmp_path, {"images": "JPEGImages"})
    survey = survey_of(tmp_path)
    assert survey.layouts == ["yolo"] and not survey.errors
    assert [sample.pair.name for sample in survey.samples] == [f"images/{number}.png" for number in range(4)]


def test_a_manifest_may_name_files_through_a_link_but_not_twice(tmp_path):
    write_pairs(tmp_path / "v2")
    link(tmp_path, {"latest": "v2"})
    rows = ["image,mask", *(f"latest/images/part{n}.png,latest/masks/part{n}.png" for n in range(8))]
    save(tmp_path / "manifest.csv", "\n".join(rows))
    assert [sample.pair.name for sample in survey_of(tmp_path).samples] == [row.split(",")[0] for row in rows[1:]]
    save(tmp_path / "manifest.csv", "\n".join([*rows, rows[1].replace("latest", "v2")]))
    assert "line 10, names v2/images/part0.png, which line 2" in messages(survey_of(tmp_path))


@pytest.mark.parametrize(
    ("layout", "image", "mask", "written"),
    [
        (manifest, "case{}/image.png", "case{}/mask.png", "{}"),
        (manifest, "case{}/image.png", "case{}/mask.png", "C:/old/{}"),
        (folders, "case{}/images/0.png", "case{}/masks/0.png", ""),
        (folders, "raw ct scans/p{}/0.png", "masks/p{}/0.png", ""),
        (folders, "images/{0}/{0}.png", "masks/{}.png", ""),
    ],
)
def test_pairing_takes_steps_in_proportion_to_the_folders(tmp_path, layout, image, mask, written):
    def calls(count):
        pairs = sorted((image.format(number), mask.format(number)) for number in range(count))
        save(tmp_path / "a.csv", "\n".join(["image,mask", *(",".join(map(written.format, pair)) for pair in pairs)]))
        tree = Tree(
            tmp_path, sorted(["a.csv", *itertools.chain(*pairs), *(f"images/x{n}/x.jpg" for n in range(count))])
        )
        with cProfile.Profile() as profile:
            found = layout.discover(tree, LayoutSettings())
        assert sorted((pair.name, tree.name_of(pair.mask.path)) for pair in found.pairs) == pairs
        return pstats.Stats(profile).total_calls

    assert calls(400) < 5 * calls(100)


def test_a_bare_name_is_found_only_if_one_file_fits():
    tree = Tree(Path("/data"), ["images/a.png", "masks/a.png", "train/images/b.png", "val/images/b.png"])
    assert tree.locate("A.PNG", role="mask") == "/data/masks/a.png"
    assert tree.locate("b.png", role="image", split="validation") == "/data/val/images/b.png"
    assert tree.locate("b.png", role="image") is None
