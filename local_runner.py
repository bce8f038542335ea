"""Runs the pipeline on this machine: `python local_runner.py ARGS` is `maskline run ARGS`."""

import importlib.util
import os
import shlex
import sys


def start(verb: str) -> None:
    if not all(importlib.util.find_spec(name) for name in ("tfx", "click", "pydantic", "rich", "tifffile")):
        home = os.path.dirname(os.path.abspath(__file__))
        python = os.path.relpath(os.path.join(home, ".venv", "bin", "python"))
        command = shlex.join([python, *sys.argv])
        if not os.path.exists(python):
            where = [] if home == os.getcwd() else ["-C", os.path.relpath(home)]
            command = f"{shlex.join(['make', *where, 'install'])} && {command}"
        print(f"This Python lacks Maskline's dependencies. Use:\n\n    {command}", file=sys.stderr)
        sys.exit(2)

    from maskline.pipeline.cli.main import main

    main([verb, *sys.argv[1:]])


if __name__ == "__main__":
    start("run")
