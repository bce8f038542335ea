"""The `maskline` command, and its exit statuses."""

import atexit
import errno
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

from maskline.modules.cache import with_addresses
from maskline.modules.config.passwords import redacted
from maskline.modules.errors import DISK_FULL, InputError, RunError, lacking, path_fault
from maskline.pipeline.cli.commands.data import check, list_choices
from maskline.pipeline.cli.commands.history import clean, lineage, report, runs
from maskline.pipeline.cli.commands.kubeflow import kubeflow
from maskline.pipeline.cli.commands.labelling import audit, cross_validate, suggest
from maskline.pipeline.cli.commands.releases import promote, rollback
from maskline.pipeline.cli.commands.scoring import compare, evaluate, tune
from maskline.pipeline.cli.commands.serving import export, predict, serve
from maskline.pipeline.cli.commands.training import benchmark, run, train
from maskline.pipeline.cli.text import printable

CRASHED, BAD_INPUT = 1, 2


@click.group(
    commands=[
        run,
        check,
        train,
        predict,
        serve,
        tune,
        suggest,
        audit,
        cross_validate,
        evaluate,
        compare,
        export,
        runs,
        lineage,
        report,
        rollback,
        promote,
        clean,
        kubeflow,
        benchmark,
        list_choices,
    ],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
    epilog="Exit status: 0 done, 1 crashed, 2 bad input or config, 3 a model was rejected.",
)
@click.version_option(package_name="maskline")
def maskline() -> None:
    """Turns a folder of images and masks into a served U-Net, and keeps it until a new one is shown to be no worse.

    Start with `maskline run` for the demo, or `maskline run --data FOLDER`.
    """


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it twice, and a checkpoint is being saved
    sys.exit(128 + signal.SIGTERM)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    gc.set_threshold(200_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)  # nor is any worth collecting at the end
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, _terminate)

    def fail(message: str, status: int) -> NoReturn:
        message = with_addresses(redacted(message))
        click.echo(printable(message), err=True)
        if "--json" in arguments:
            click.echo(json.dumps({"error": message}))
        sys.exit(status)

    try:
        sys.exit(maskline.main(arguments, "maskline", standalone_mode=False))
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "maskline"
        message, options = error.format_message(), error.ctx.command.params if error.ctx else []
        if "unexpected extra" in message and any("--data" in option.opts for option in options):
            message += f". To name the data: {command} --data PATH"
        fail(message + (f"\nSee `{command} --help`." if arguments else ""), BAD_INPUT)
    except InputError as error:
        fail(str(error), BAD_INPUT)
    except RunError as error:
        fail(str(error), CRASHED)
    except OSError as error:
        if fault := path_fault(error):
            fail(fault, BAD_INPUT)
        fail(DISK_FULL if os.strerror(errno.ENOSPC) in str(error) else str(error), CRASHED)
    except ModuleNotFoundError as error:
        explained = lacking(error)
        fail(str(explained or traceback.format_exc()), BAD_INPUT if explained else CRASHED)
    except click.Abort:
        fail("Interrupted.", 128 + signal.SIGINT)
    except Exception as error:
        fail(DISK_FULL if "disk is full" in str(error) else traceback.format_exc(), CRASHED)  # SQLite's words
