"""Starts `maskline serve`, and calls it."""

import itertools
import json
import os
import subprocess
from contextlib import contextmanager

import httpx

from tests.samples import MASKLINE


@contextmanager
def serving(*arguments, log=None, **environment):
    words = [MASKLINE, "serve", "--port", "0", "--name", "parts", "--json", *arguments]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | environment
    ) as process:
        try:
            about = json.loads("".join(itertools.takewhile(lambda line: line != "}\n", process.stdout)) + "}")
            with httpx.Client(base_url=about["url"], timeout=60, trust_env=False) as client:
                client.process = process
                yield client
        finally:
            process.kill()


def upload(client, content, **options):
    return client.post("/predict", files={"image": ("part.jpg", content)}, **options)
