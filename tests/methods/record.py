"""`make record-methods`: records each method's results beside its version, for tests/modules/test_methods.py."""

import argparse
import json
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from maskline.modules import methods
from maskline.modules.environment import tensorflow_environment
from tests.methods.results import changed

RECORDED = Path(__file__).with_name("recorded.json")
METHODS = ("READING", "TRAINING", "SCORING")


def results_of(method, folder):
    return dict(import_module(f"tests.methods.{method.lower()}").results(folder))


def updated(recorded, version, results, unreleased=False):
    """Raises ValueError if one version would stand for two methods. Results that still agree keep their figures."""
    earlier = recorded["results"]
    different = changed(earlier, results)
    if version < recorded["version"] and not unreleased:
        raise ValueError(f"its version has fallen from {recorded['version']} to {version}")
    if different and version == recorded["version"] and not unreleased:
        raise ValueError(f"its version is still {version}, but these results have changed: {'; '.join(different)}")
    kept = {name: earlier[name] for name in results if name in earlier and name not in different}
    return {"version": version, "results": results | kept}


def as_text(records):
    """A line for each result, so that a diff shows which have changed."""
    parts = []
    for method, record in records.items():
        lines = ",\n".join(
            f"    {json.dumps(name)}: {json.dumps(result)}" for name, result in record["results"].items()
        )
        parts.append(f'  "{method}": {{"version": {record["version"]}, "results": {{\n{lines}\n  }}}}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unreleased", nargs="+", default=[], choices=METHODS, help="whose version no release has")
    unreleased, records = parser.parse_args().unreleased, json.loads(RECORDED.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(tensorflow_environment(), TF_CPP_MIN_LOG_LEVEL="2", MASKLINE_CACHE=f"{scratch}/cache")
        for method in METHODS:
            results = results_of(method, Path(scratch))
            try:
                records[method] = updated(records[method], getattr(methods, method), results, method in unreleased)
            except ValueError as error:
                sys.exit(
                    f"Nothing was recorded. For {method}, {error}.\n"
                    f"Raise {method} in modules/methods.py, and record again. Or, if no release has this "
                    f'version yet: make record-methods ARGS="--unreleased {method}"'
                )
    RECORDED.write_text(as_text(records))
    print(f"Recorded in {RECORDED}")


if __name__ == "__main__":
    main()
