"""Finds the functions that a user's own settings name as `package.module:function`.

Nothing else may name code: no data folder, model or card is ever passed to this module.
"""

import ast
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.config.values import names_code
from maskline.modules.errors import InputError, suggestion
from maskline.modules.files import digest, file_digest


def named_functions(config: Config) -> list[str]:
    return [name for name in (config.model.architecture, *(config.train.loss or ())) if names_code(name)]


def code_folders(config: Config) -> tuple[str, ...]:
    """Lists the folders of the user's functions, for processes that have another current folder."""
    return tuple(dict.fromkeys(str(_locate(name, config)[0]) for name in named_functions(config)))


def code_digests(config: Config) -> dict[str, str]:
    """Digests each function's file, and the user's files that it imports. Nothing is run."""
    return {
        name: digest(sorted(map(file_digest, _with_imports(*_locate(name, config)))))
        for name in named_functions(config)
    }


def import_functions(config: Config) -> None:
    """Makes `users_function` work in this process."""
    # At the end, so that a user's keras.py or random.py hides nothing.
    sys.path.extend(folder for folder in code_folders(config) if folder not in sys.path)


def users_function(name: str) -> Callable[..., Any]:
    module_name, _, function = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # whatever their file raises
        raise failure_of(name, "can't be imported", error) from error
    if not callable(getattr(module, function, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        advice = suggestion(function, defined) if defined else "Define it there, or give your file a name of its own."
        raise InputError(f"Your settings name {name}, but {module.__file__} has no function {function}.\n{advice}")
    return getattr(module, function)


def failure_of(name: str, finding: str, error: Exception) -> InputError:
    home = name.partition(":")[0].partition(".")[0]
    frames = traceback.walk_tb(error.__traceback__)
    users_frames = [
        (frame, line) for frame, line in frames if frame.f_globals.get("__name__", "").partition(".")[0] == home
    ]
    place = f" in {users_frames[-1][0].f_code.co_filename}, line {users_frames[-1][1]}" if users_frames else ""
    return InputError(f"{name} {finding}. It raised {type(error).__name__}{place}: {error}\nCorrect it, and run again.")


def _locate(name: str, config: Config) -> tuple[Path, Path]:
    """Gives the folder that Python would import it from, and its file."""
    module = name.partition(":")[0]
    for folder in (Path(folder).expanduser().absolute() for folder in (*sys.path, *config.runtime.code_folders, ".")):
        if file := _file_of(folder, module.split(".")):
            return folder, file
    raise InputError(
        f"Your settings name {name}, but there is no file {module.replace('.', '/')}.py in the current folder or on "
        "Python's path.\nRun Maskline from the folder that holds it, or give that folder in runtime.code_folders."
    )


def _file_of(folder: Path, module: Sequence[str]) -> Path | None:
    path = folder.joinpath(*module)
    return next((file for file in (path / "__init__.py", path.with_name(f"{path.name}.py")) if file.is_file()), None)


def _with_imports(folder: Path, file: Path) -> set[Path]:
    """Lists a file and the user's files that it imports. Of an installed package, only its own files count."""
    installed = folder in {Path(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")}
    package = file.relative_to(folder).parts[0]
    found, pending = {file}, [file]
    while pending:
        for module in _imports_of(pending.pop(), folder):
            other = _file_of(folder, module)
            if other and other not in found and not (installed and module[0] != package):
                found.add(other)
                pending.append(other)
    return found


def _imports_of(file: Path, folder: Path) -> Iterator[Sequence[str]]:
    """Lists every name that may be a module which importing this file runs."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {error}.\nCorrect it, and run again.") from error
    package = file.relative_to(folder).parts[:-1]
    names = [package]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names += [(*base, *(node.module.split(".") if node.module else ()), alias.name) for alias in node.names]
    return (name[:length] for name in names for length in range(1, len(name) + 1))
