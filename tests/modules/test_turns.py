import multiprocessing
import time

import pytest

from maskline.modules import turns
from maskline.modules.events import ignore
from maskline.modules.turns import Turns


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(turns, "_LOOK", 0.01)


def test_no_two_processes_have_the_turn_at_once(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")

    def add(name):
        for _ in range(10):
            with Turns(tmp_path / "turns").taken(name, ignore):
                before = int(count.read_text())
                time.sleep(0.002)
                count.write_text(str(before + 1))

    processes = [multiprocessing.get_context("fork").Process(target=add, args=[f"run_{number}"]) for number in range(6)]
    for action in ("start", "join"):
        for process in processes:
            getattr(process, action)()
    assert count.read_text() == "60" and not list((tmp_path / "turns").iterdir())


def test_a_turn_is_kept_for_the_next_step_until_it_lapses(tmp_path):
    place, told = Turns(tmp_path), []
    for seconds in (3600, 1):
        with place.taken("first", told.append, lambda seconds=seconds: seconds):
            assert place.holders() == {"first"}
    assert (place.holders(), told) == ({"first"}, [])
    with place.taken("second", told.append):
        assert place.holders() == {"second"}
    assert [event["text"].split()[:4] for event in told if event["kind"] == "note"] == [
        ["Waiting", "for", "run", "first"]
    ]


def test_a_long_step_keeps_its_turn_and_a_failed_one_gives_it_up(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_RENEWAL", 0.05)
    place = Turns(tmp_path)
    with pytest.raises(KeyError), place.taken("first", ignore, lambda: 3600):
        (ticket,) = tmp_path.iterdir()
        while ticket.exists():
            time.sleep(0.05)
        assert place.holders() == {"first"}
        raise KeyError
    assert not place.holders()
