"""Sends `maskline serve` what is heaviest within its limits, and watches its memory, its health and an ordinary client.

python benchmarks/serving_stress.py WORKDIR PHOTO [--cap 3072]

The model must take 8-bit images. The server is killed if it passes the cap, in MiB.
"""

import argparse
import base64
import io
import itertools
import json
import select
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import urllib3
from measuring import maskline
from PIL import Image

ROUTE = "/v1/models/maskline:predict"


def as_file(content: bytes) -> bytes:
    return json.dumps({"instances": [{"b64": base64.b64encode(content).decode()}]}).encode()


def blank(width: int, height: int) -> bytes:
    Image.new("L", (width, height)).save(file := io.BytesIO(), "PNG")
    return as_file(file.getvalue())


def as_pixels(side: int) -> bytes:
    return b'{"signature_name":"pixels","inputs":[%b]}' % b",".join([b"[%b]" % b",".join([b"[99]"] * side)] * side)


def request(body: bytes, length: int | None = None) -> bytes:
    return f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n".encode() + body


# What is sent, by how many clients, and for how many seconds each waits for a reply, of which it reads only the start.
LOADS: dict[str, tuple[Callable[[], bytes], int, float]] = {
    "2000x2000 pixels as JSON": (lambda: request(as_pixels(2000)), 1, 60),
    "3500x3500 pixels as JSON": (lambda: request(as_pixels(3500)), 1, 60),
    "32 requests of 63 MiB": (lambda: request(as_file(bytes(47 * 2**20))), 32, 60),
    "40 clients that never read": (lambda: request(as_pixels(700)), 40, 20),
    "6 PNGs of 3600x3600": (lambda: request(blank(3600, 3600)), 6, 60),
    "3 PNGs of 7071x7071, abandoned": (lambda: request(blank(7071, 7071)), 3, 3),
    "a PNG of 1x20,000,000": (lambda: request(blank(1, 20_000_000)), 1, 60),
    "32 stalled uploads": (lambda: request(b"{", 1000), 32, 15),
    "200 half headers": (lambda: b"GET /health HTTP/1.1\r\nHo", 200, 15),
}


def send(address: tuple[str, int], content: bytes, seconds: float) -> tuple[str, socket.socket]:
    connection = socket.create_connection(address)
    with suppress(OSError):
        connection.sendall(content)
        if not select.select([connection], [], [], seconds)[0]:
            return "no reply yet", connection
        return connection.recv(12)[9:].decode() or "dropped", connection
    return "dropped", connection


def watch(server: psutil.Popen, url: str, photo: bytes, cap: int, load: Callable[[], object]) -> str:
    done, peaks, waits, statuses = threading.Event(), [0], [0.0], Counter[int]()

    def memory() -> None:
        peaks.append(server.memory_info().rss >> 20)
        if peaks[-1] > cap:
            server.kill()

    def health() -> None:
        started = time.perf_counter()
        urllib3.PoolManager().request("GET", f"{url}/health", retries=False, timeout=60)
        waits.append(time.perf_counter() - started)

    def ordinary() -> None:
        statuses[urllib3.PoolManager().request("POST", url + ROUTE, body=photo, retries=False, timeout=60).status] += 1

    def repeat(look: Callable[[], None], pause: float) -> None:
        while not done.wait(pause):
            look()

    with ThreadPoolExecutor(3) as pool:
        watchers = list(map(pool.submit, [repeat] * 3, (memory, health, ordinary), (0.02, 0.1, 0.2)))
        try:
            outcome = load()
            time.sleep(1)
        finally:
            done.set()
        for watcher in watchers:
            watcher.result()
    return f"{outcome}; {max(peaks):,} MiB; health in {max(waits):.2f} s at worst; ordinary requests {dict(statuses)}"


def main(workdir: str, photo: bytes, cap: int) -> None:
    command = maskline("serve", "--port", "0", "--json", "--workdir", workdir)
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        url = json.loads("".join(itertools.takewhile(lambda line: line != "}\n", server.stdout)) + "}")["url"]
        address = "127.0.0.1", urlsplit(url).port or 0

        def clients(loads: list[tuple[bytes, float]]) -> dict[str, int]:
            with ThreadPoolExecutor(len(loads)) as pool:
                results = list(pool.map(lambda load: send(address, *load), loads))
            for _, connection in results:
                connection.close()
            return dict(Counter(status for status, _ in results))

        try:
            print("idle:", watch(server, url, photo, cap, dict), flush=True)
            loads = {name: [(make(), seconds)] * count for name, (make, count, seconds) in LOADS.items()}
            loads["all at once"] = [(content, 30) for some in loads.values() for content, _ in some]
            for name, some in loads.items():
                print(f"{name}:", watch(server, url, photo, cap, partial(clients, some)), flush=True)
            waiting = [send(address, request(blank(7071, 7071)), 0)[1] for _ in range(30)]
            started = time.perf_counter()
            server.terminate()
            print(f"SIGTERM: status {server.wait()} after {time.perf_counter() - started:.1f} s", waiting[-1].recv(999))
        finally:
            with suppress(psutil.Error):
                server.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workdir")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--cap", type=int, default=3072)
    options = parser.parse_args()
    main(options.workdir, as_file(options.photo.read_bytes()), options.cap)
