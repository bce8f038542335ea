"""A MinIO server on loopback, and its buckets mounted by FUSE."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
import s3fs

from tests.modules.data.test_real_tools import TOOLS
from tests.processes import free_port, running, wait_until

KEY, SECRET = "tester", "only-for-this-test"


class S3Server:
    def __init__(self, home):
        self._home, self._port, self._running = home, free_port(), ExitStack()
        self.url = f"http://127.0.0.1:{self._port}"
        # Only these credentials, and none of this machine's.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        self.environment |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": self.url}
        self.environment |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        self.environment |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.url, use_listings_cache=False)

    def start(self):
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        command = [TOOLS / "minio/bin/minio", "server", "--address", f"127.0.0.1:{self._port}", self._home / "objects"]
        environment = settings | {"HOME": str(self._home)}
        self._running.enter_context(running(command, self._home / "minio.log", env=environment))

        def is_ready():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/minio/health/cluster", trust_env=False).is_success

        wait_until(is_ready, 60)

    def kill(self):
        self._running.close()

    @contextmanager
    def mounted(self, bucket, folder, driver, *options):
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            pytest.skip("this machine has no FUSE, so no bucket can be mounted")
        folder.mkdir(parents=True)
        settings = {"HOME": str(self._home), "PATH": os.environ["PATH"]}
        if driver == "s3fs":
            command = ["s3fs", bucket, folder, "-f", "-o", f"url={self.url},use_path_request_style", *options]
            settings |= {"AWSACCESSKEYID": KEY, "AWSSECRETACCESSKEY": SECRET}
        else:
            command = ["rclone", "mount", f":s3:{bucket}", folder, "--s3-provider=Minio", "--s3-endpoint", self.url]
            command += options
            settings |= {"RCLONE_S3_ACCESS_KEY_ID": KEY, "RCLONE_S3_SECRET_ACCESS_KEY": SECRET}
        log = self._home / f"{driver}.log"
        with running(command, log, env=settings) as process:
            try:
                wait_until(lambda: os.path.ismount(folder) or process.poll() is not None, 60)
                if not os.path.ismount(folder) and "not permitted" in log.read_text():
                    pytest.skip("this machine lets no bucket be mounted with FUSE")
                assert os.path.ismount(folder), log.read_text()
                yield folder
            finally:
                subprocess.run([shutil.which("fusermount3"), "-uzq", folder])


@contextmanager
def serving_s3(home):
    home.mkdir()
    server = S3Server(home)
    try:
        server.start()
        yield server
    finally:
        server.kill()
