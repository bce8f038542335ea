import numpy as np
from PIL import Image

from tests.samples import command, command_json, save, write_pairs


def test_check_prints_all_that_it_found_even_when_it_exits_2(tmp_path):
    truth = write_pairs(tmp_path / "data", (0, 1, 255), count=40)
    del truth["part0"], truth["part1"]
    save(tmp_path / "data/images/part0.png", b"broken")
    save(tmp_path / "data/masks/part1.png", np.zeros((5, 5), np.uint8))
    found = command_json("check", "data", cwd=tmp_path, status=2)
    counts = np.bincount(np.ravel(list(truth.values()))).tolist()
    assert found["classes"] == [
        {"name": "background", "value": 0, "pixels": counts[0]},
        {"name": "foreground", "value": 1, "pixels": counts[1]},
    ]
    assert (found["pairs"], sum(found["splits"].values()), found["ignored_pixels"]) == (38, 38, counts[2])
    assert (found["channels"], found["bit_depth"]) == (3, 8)
    files = ["data/images/part0.png", "data/masks/part1.png"]
    assert [(problem["severity"], problem["file"]) for problem in found["problems"]] == [("error", f) for f in files]
    assert command_json("check", "data", "--set", "data.on_error=skip", cwd=tmp_path)["skipped"] == files
    assert "does not exist" in command_json("check", "lost", cwd=tmp_path, status=2)["problems"][0]["message"]


def test_names_stay_text_and_the_preview_shows_each_class(tmp_path):
    write_pairs(tmp_path / "data", (0, 1, 2))
    save(tmp_path / "data/classes.txt", "background\n[red]x[/red]\n\x1b[2Jy")
    done = command("check", "data", "--preview", "out/sheet.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "[red]x[/red]" in done.stdout and "\x1b" not in done.stdout
    sheet = np.asarray(Image.open(tmp_path / "out/sheet.png"), float)[60:]
    for colour in ((230, 159, 0), (86, 180, 233)):  # each laid over noise of mean 128
        assert np.mean(np.abs(sheet - 0.65 * np.array(colour) - 45).max(axis=2) < 25) > 0.005

    mask = (tmp_path / "data/masks/part0.png").read_bytes()
    assert command("check", "data", "--preview", "data/masks/part0.png", cwd=tmp_path).returncode == 2
    assert (tmp_path / "data/masks/part0.png").read_bytes() == mask
