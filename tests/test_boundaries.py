"""The rules that keep the layers apart, and the commands quick."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from tests.samples import ROOT, write_pairs

SOURCE = [file for layer in ("pipeline", "components", "modules") for file in sorted((ROOT / layer).rglob("*.py"))]
# Each may import only those before it. The single files in modules/ come first of all.
ORDER = [
    "config",
    "data",
    "preprocessing",
    "models",
    "planning",
    "exports",
    "tasks",
    "inference",
    "evaluation",
    "conversion",
    "releases",
    "training",
    "labelling",
    "report",
    "cloud",
    "server",
]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        ("modules", ("tfx.", "maskline.components.", "maskline.pipeline.")),
        ("components", ("maskline.pipeline.",)),
    ],
)
def test_imports_run_one_way(layer, forbidden):
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    assert [(f.name, name) for f in files for name in imports_of(f) if f"{name}.".startswith(forbidden)] == []


def test_the_packages_in_modules_have_one_order():
    rank, home = {name: at for at, name in enumerate(ORDER)}, ROOT / "modules"
    assert {path.parent.name for path in home.glob("*/__init__.py")} == set(rank)
    upwards = [
        (str(file.relative_to(home)), name)
        for file in home.rglob("*.py")
        for name in imports_of(file)
        if name.startswith("maskline.modules.")
        and rank.get(name.split(".")[2], -1) > rank.get(file.relative_to(home).parts[0], -1)
    ]
    assert upwards == []


def test_the_source_has_no_mocks():
    assert [file.name for file in SOURCE if any(name.startswith("unittest") for name in imports_of(file))] == []


def test_private_names_of_others_are_used_in_one_module():
    def reaches_in(file):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        defined = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)} | {"_exit"}
        defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        return any(n.attr.startswith("_") and not n.attr.endswith("__") and n.attr not in defined for n in attributes)

    assert [file.name for file in SOURCE if reaches_in(file)] == ["tfx_internals.py"]


@pytest.mark.parametrize(
    ("arguments", "status", "also_absent"),
    [
        (["--help"], 0, {"numpy", "pydantic"}),
        (["run", "--set", "no.such=1"], 2, {"numpy"}),
        (["run", "--data", "data", "--set", "data.classes={a: 0, b: 1}"], 2, set()),
    ],
)
def test_help_config_and_reading_files_import_no_tensorflow(tmp_path, arguments, status, also_absent):
    write_pairs(tmp_path / "data")
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
        "from maskline.pipeline.cli.main import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    loaded = set(done.stdout.split())
    assert done.returncode == status and "click" in loaded, done.stderr
    assert not loaded & {"tensorflow", "tfx", "apache_beam", "keras", *also_absent}


def test_no_files_import_each_other_in_a_circle():
    files = {"maskline." + ".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in SOURCE}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    graph = {
        name: {
            known for full in imports_of(file) if (known := full if full in files else full.rpartition(".")[0]) in files
        }
        for name, file in files.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(files)
