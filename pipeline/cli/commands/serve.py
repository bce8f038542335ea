"""`maskline serve`"""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from maskline.pipeline.cli.options import Shared, model_option, runtime_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.inference.runtimes import Runtime


@click.command()
@click.option("--host", metavar="ADDRESS", help="Where to listen; 0.0.0.0 is everywhere.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="The port; 0 takes a free one.  [default: 8501]")
@click.option("--name", default="maskline", show_default=True, help="The model's name in URLs.")
@click.option("--label-studio", metavar="ADDRESS", help="Also draw masks inside the Label Studio at this address.")
@model_option
@runtime_option("the one that `predict` chose")
@shared_options
def serve(
    shared: Shared,
    host: str | None,
    port: int | None,
    name: str,
    label_studio: str | None,
    model: str | None,
    runtime: "Runtime | None",
) -> int:
    """Serve the live model over HTTP, and follow its releases.

    Open the address in a browser, or send a photo: curl -F image=@part.jpg localhost:8501/predict -o mask.png

    To ask clients for a token, set MASKLINE_TOKEN.
    """
    pixel_size = shared.config().data.pixel_size  # a mistyped setting is refused before anything is loaded

    from maskline.pipeline import serving
    from maskline.pipeline.cli.display import print_json

    def ready(about: dict[str, Any]) -> None:
        if shared.as_json:
            print_json(about)
            sys.stdout.flush()

    with suppress(SystemExit, KeyboardInterrupt):  # for a server, SIGTERM and Ctrl-C are the usual end
        options: dict[str, Any] = {"host": host, "port": port, "name": name, "model": model, "runtime": runtime}
        serving.serve(
            shared.workdir,
            pixel_size=pixel_size,
            label_studio=label_studio,
            on_ready=ready,
            read=shared.stored_model,
            **options,
        )
    return 0
