"""Loads `maskline serve`: its start, its rate beside `predict`, a long run across releases, and an overload.

python benchmarks/serving_load.py WORKDIR IMAGES [--requests 10000]

The workdir needs two versions. It is copied first, as the test rolls the second back and promotes it again.
"""

import argparse
import asyncio
import itertools
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import psutil
from measuring import maskline, measure

Reply = tuple[int, str, float]  # status, version, seconds


async def ask(url: str, files: Iterator[bytes], clients: int) -> list[Reply]:
    async def client(session: aiohttp.ClientSession) -> list[Reply]:
        replies = []
        for file in files:
            started, form = time.perf_counter(), aiohttp.FormData()
            form.add_field("image", file, filename="image")
            async with session.post(f"{url}/predict", data=form) as reply:
                await reply.read()
                replies.append((reply.status, reply.headers["Maskline-Version"], time.perf_counter() - started))
        return replies

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return [
            reply
            for of_client in await asyncio.gather(*(client(session) for _ in range(clients)))
            for reply in of_client
        ]


def load_test(workdir: Path, images: Path, requests: int) -> None:
    there = ("--workdir", str(workdir))
    predicted = json.loads(
        measure(maskline("predict", str(images), "--out", str(workdir / "out"), "--json", *there)).output
    )
    files = [Path(entry["image"]).read_bytes() for entry in predicted["masks"]]
    print(f"predict: {len(files) / predicted['seconds']:.1f} images/s, with {predicted['runtime']}")

    started = time.perf_counter()
    with psutil.Popen(maskline("serve", "--port", "0", "--json", *there), stdout=subprocess.PIPE, text=True) as server:
        try:
            about = json.loads("".join(itertools.takewhile(lambda line: line != "}\n", server.stdout)) + "}")
            asyncio.run(ask(about["url"], iter(files[:1]), 1))
            print(f"The first mask came {time.perf_counter() - started:.1f} s after the start")

            def load(count: int, clients: int = 8) -> tuple[list[Reply], float]:
                began = time.perf_counter()
                replies = asyncio.run(ask(about["url"], itertools.islice(itertools.cycle(files), count), clients))
                return replies, count / (time.perf_counter() - began)

            print(f"8 clients: {load(2 * len(files))[1]:.1f} images/s")
            changes = {2: ["rollback"], 5: ["promote", str(about["version"]), "--reason", "a load test"]}
            answers, megabytes, commands = Counter[tuple[int, str]](), [], list[subprocess.Popen]()
            for tenth in range(10):
                if tenth in changes:
                    assert not any(command.wait() for command in commands)
                    commands.append(subprocess.Popen(maskline(*changes[tenth], *there), stdout=subprocess.DEVNULL))
                answers.update(reply[:2] for reply in load(requests // 10)[0])
                megabytes.append(round(server.memory_info().rss / 1e6))
            assert not any(command.wait() for command in commands)
            print(f"Replies by status and version: {dict(answers)}\nMB after each tenth: {megabytes}")

            replies, _ = load(5000, clients=320)
            refused = statistics.median(seconds for status, _, seconds in replies if status == 429)
            print(f"320 clients: {dict(Counter(reply[0] for reply in replies))}; a 429 takes {refused:.2f} s")
            replies, rate = load(2 * len(files))
            print(f"Then 8 again: {dict(Counter(reply[0] for reply in replies))}, {rate:.1f} images/s")
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workdir", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        load_test(shutil.copytree(options.workdir, Path(folder, "work")), options.images, options.requests)
