"""Follows a page of the manual as a reader would."""

import os
import re
import subprocess

from tests.samples import MASKLINE, ROOT


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def follow(text, home):
    """Runs each line in the folder that the last `cd` chose. Gives the `maskline` commands' results, by command."""
    path = os.pathsep.join([str(MASKLINE.parent), os.environ["PATH"]])
    options = {"env": {**os.environ, "HOME": str(home), "PATH": path}, "text": True, "timeout": 900}
    folder, results = ROOT, {}
    for line in "".join(blocks(text, "sh")).splitlines():
        program, argument, *_ = line.split()
        if program == "cd":
            folder = home / argument.removeprefix("~/")
            continue
        if argument == "serve":  # it runs until it is stopped; the test calls it below
            continue
        done = subprocess.run(line, shell=True, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        print(f"$ {line}\n{done.stdout}")
        assert done.returncode in ((0, 3) if argument == "run" else (0,))
        if program == "maskline":
            results.setdefault(argument, []).append(done)
    return folder, results
