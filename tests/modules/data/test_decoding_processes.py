import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import pytest

from maskline.modules.data.survey.check import _start_worker
from tests.processes import wait_until, wait_until_gone
from tests.samples import MASKLINE, save


@pytest.mark.skipif(sys.platform != "linux", reason="other systems decode in threads")
def test_a_killed_decoding_process_gives_a_message(tmp_path):
    blank = save(tmp_path / "blank.png", np.zeros((3000, 3000), np.uint8)).read_bytes()  # small, and slow to decode
    for index in range(400):
        save(tmp_path / f"data/images/{index}.png", blank)
        save(tmp_path / f"data/masks/{index}.png", blank)
    with subprocess.Popen([MASKLINE, "check", "data"], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as check:
        workers = wait_until(psutil.Process(check.pid).children)
        workers[0].kill()
        message = check.communicate(timeout=300)[1]
    assert check.returncode == 1
    assert "Traceback" not in message and "out of memory" in message and "data/images/" in message
    wait_until_gone(workers)


def test_a_decoding_process_ends_on_sigterm_whatever_handler_its_parent_has():
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with ProcessPoolExecutor(1, get_context("fork"), _start_worker) as pool:
            assert pool.submit(signal.getsignal, signal.SIGTERM).result() == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, before)
