from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.label_files import HEIGHT, WIDTH, WRITERS, cvat_xml, scenes
from maskline.modules.data.survey.ledger import ledger_of
from tests.samples import command, command_json, photo, save, survey_of, write_pairs

EXTRAS = st.tuples(
    st.sampled_from(["", "images/", "masks/", ".git/a/", "__MACOSX/", "old/deep/"]),
    st.sampled_from(["part00", "part01_mask", "other", ".hidden", "README"]),
    st.sampled_from([".png", ".jpg", ".json", ".txt", ".heic", ".npy", ""]),
).map("".join)


def pairs(root, _):
    write_pairs(root / "wrapper")


@settings(max_examples=60)
@given(st.sampled_from([pairs, *WRITERS]), st.sets(EXTRAS, max_size=4), st.data())
def test_files_used_plus_files_left_out_are_the_files_present(tmp_path_factory, write, extras, data):
    root = tmp_path_factory.mktemp("data")
    write(root, scenes(6))
    written = sorted(path for path in root.rglob("*") if path.is_file())
    for path in data.draw(st.sets(st.sampled_from(written), max_size=2)):
        path.unlink() if data.draw(st.booleans()) else path.write_bytes(b"?")
    for name in sorted(extras):
        save(root / name, photo(name) if name.endswith("png") else "?")

    survey = survey_of(root, "data.on_error=skip", "data.missing_masks=skip")
    ledger, present = ledger_of(survey), sorted(str(path) for path in root.rglob("*") if path.is_file())
    assert sorted(entry.file for entry in ledger.files) == present
    files = ledger.accounts["files"]
    assert files.used.total() + files.left_out.total() == len(present)
    images = {entry.file for entry in ledger.files if entry.used_as == "image"}
    assert images == {sample.pair.image for sample in survey.samples}
    pixels = ledger.pixels.used.total() + ledger.pixels.left_out.total()
    assert pixels - ledger.pixels.left_out["another class lies on top"] == len(survey.samples) * HEIGHT * WIDTH


def test_each_file_has_its_own_reason_and_the_terminal_has_the_totals(tmp_path):
    cvat_xml(tmp_path, scenes())
    save(tmp_path / "images/part00.png", "?"), save(tmp_path / "images/new.png", photo(0))
    save(tmp_path / "scan.heic", "?"), save(tmp_path / ".git/HEAD", "?")
    (tmp_path / "images/part01.png").unlink()
    result = command_json("check", tmp_path, "--set", "data.on_error=skip")
    assert {
        entry["file"].removeprefix(f"{tmp_path}/"): entry["left_out"] for entry in result["files"] if entry["left_out"]
    } == {
        "images/part00.png": "unreadable file",
        "images/new.png": "it is in no annotation file",
        "scan.heic": "this layout has no use for it (.heic)",
        ".git/HEAD": "it is hidden, or belongs to the system or to a workdir",
    }
    assert result["ledger"]["annotations"] == {
        "used": {"shape": 12},
        "left_out": {"unreadable file": 2, "the image is missing": 2},
    }
    assert "Files: 7 used (image: 6, annotations: 1), and 4 left out." in command("check", tmp_path).stdout
