"""Follows docs/tutorial.md as a reader would, through the real command and three real TFX runs."""

import csv

import pytest

from tests.guides import blocks, follow
from tests.samples import ROOT, command_json
from tests.servers import serving, upload

PAGE = (ROOT / "docs/tutorial.md").read_text()
STORY, _ = PAGE.split("## Use your own photos")  # the commands after this heading need the reader's data


def flagged(predictions):
    with (predictions / "regions.csv").open() as file:
        return {row["file"] for row in csv.DictReader(file) if row["verdict"] == "flagged"}


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(tmp_path):
    folder, results = follow(STORY, tmp_path)
    assert blocks(STORY, "yaml") == [(folder / "quick.yaml").read_text()]
    assert "40 pairs (28 train, 3 validation, 9 test)" in results["check"][0].stdout
    assert all((folder / name).is_file() for name in ("preview.png", "week1.html", "week3.html"))

    runs = command_json("runs", cwd=folder)
    assert [done.returncode for done in results["run"]] == [0, 0, 0, 3, 3]
    assert [(run["status"], run["decision"], run["version"]) for run in runs] == [
        ("pushed", "passed", 1),
        ("unchanged", "passed", 1),
        ("pushed", "passed", 2),
        ("rejected", "worse", None),
        ("rejected", "withdrawn", None),
    ]
    assert ["Latency" in done.stdout for done in results["run"]] == [True, False, True, True, False]

    _, _, second, third, withdrawn = runs
    assert second["difference"]["low"] > 0
    assert "new-photos/bright.png" in flagged(folder / "predictions-1")
    assert flagged(folder / "predictions-2") == {"new-photos/bright.png", "new-photos/dark.png"}
    assert third["difference"]["value"] > 0  # the thick masks flatter it
    assert "earlier test images" in third["reasons"][0]
    assert "images/week2_000.png" in " ".join(withdrawn["reasons"])

    releases = command_json("lineage", cwd=folder)["history"]
    assert [(release["action"], release["restores"], release["live"]) for release in releases] == [
        ("push", None, False),
        ("push", None, False),
        ("rollback", 1, False),
        ("promote", 2, True),
    ]
    assert blocks(STORY, "sh")[-1] == "maskline serve\n"
    with serving("--workdir", folder / "maskline-work") as client:
        reply = upload(client, (folder / "new-photos/dark.png").read_bytes(), headers={"Accept": "application/json"})
    assert (reply.json()["model_version"], reply.json()["verdict"]) == ("4", "flagged")
