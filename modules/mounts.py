"""Buckets as folders. Vertex mounts every bucket under /gcs, and Kubeflow stages artifacts in the same way."""

import os
import re
import shutil
import tempfile
from pathlib import Path

MOUNTS_VARIABLE = "MASKLINE_MOUNTS"
_FOLDERS = {"gs": "gcs", "s3": "s3", "minio": "minio"}
_KUBEFLOW_VARIABLE = "KFP_POD_NAME"
_BUCKET_DRIVERS = re.compile(r"s3|gcsfuse|rclone|goofys|geesefs|blobfuse|ossfs|cosfs")


def _root() -> str:
    return os.environ.get(MOUNTS_VARIABLE, "").rstrip("/")


def is_bucket(path: str) -> bool:
    scheme, separator, _ = path.partition("://")
    return bool(separator) and scheme in _FOLDERS


def is_address(path: str) -> bool:
    """Says whether fsspec could read it. Only Kubeflow knows where minio:// is."""
    return bool(re.match(r"(?!(?:https?|file|minio)://)[a-z][a-z0-9+.-]+://", path, re.IGNORECASE))


def is_remote(path: str) -> bool:
    """Says whether it must be read through fsspec, as no mount shows it."""
    if not is_bucket(path):
        return is_address(path)
    if _KUBEFLOW_VARIABLE in os.environ:  # there a bucket's folder may hold only the step's own artifacts
        return is_address(path) and not os.path.exists(mounted(path))
    return is_address(path) and bool(why_unmounted(path))


def mounted(path: str) -> str:
    """Gives the folder at which an address is mounted. Any other path stays as it is."""
    scheme, _, rest = path.partition("://")
    if is_bucket(path):
        return f"{_root()}/{_FOLDERS[scheme]}/{rest.partition('?')[0]}"
    return path.removeprefix("file://")


def as_uri(path: str) -> str:
    for scheme, folder in _FOLDERS.items():
        if path.startswith(prefix := f"{_root()}/{folder}/"):
            return f"{scheme}://{path.removeprefix(prefix)}"
    return path


def why_unmounted(path: str) -> str | None:
    if not is_bucket(path):
        if is_address(path):
            return f"{path} is not a folder on this machine.\nMount it, as `rclone mount` does, and give that path."
        return None
    scheme, _, rest = path.partition("://")
    folder = mounted(f"{scheme}://{rest.partition('/')[0]}")
    if os.path.isdir(folder):
        return None
    return (
        f"{path} is in a bucket that is not mounted at {folder}.\n"
        "Mount it there, as gcsfuse does, or set MASKLINE_MOUNTS to the folder that holds your gcs/ or s3/."
    )


def bucket_driver(path: Path) -> str | None:
    """Gives the program that shows this path, if it lies in a mounted bucket. The path need not exist."""
    import psutil  # slow to import, and `predict` never needs it

    real = Path(os.path.realpath(path))
    holders = [partition for partition in psutil.disk_partitions(all=True) if real.is_relative_to(partition.mountpoint)]
    mount = max(reversed(holders), key=lambda partition: len(partition.mountpoint), default=None)
    if not (mount and "fuse" in mount.fstype):
        return None
    if mount.fstype == "fuse":  # some drivers for buckets give no name, and it does no harm to take it for one
        return "FUSE"
    driver = mount.fstype.partition(".")[2]
    return driver if _BUCKET_DRIVERS.search(driver) else None


def why_unfit_for_workdir(path: Path) -> str | None:
    """Tries, in a mounted bucket, what a run does to its files. It leaves nothing behind."""
    if not (driver := bucket_driver(path)):
        return None
    folder = Path(
        tempfile.mkdtemp(prefix=".", dir=next(ancestor for ancestor in (path, *path.parents) if ancestor.exists()))
    )
    file, doing = folder / "file", "write a file"
    try:
        file.write_text("one")
        doing = "add to a file"
        with file.open("a") as opened:
            opened.write(" two")
        doing = "change the middle of a file"
        with file.open("r+") as opened:
            opened.write("ONE")
        doing = "rename a file over another"
        (folder / "other").touch()
        if file.replace(folder / "other").read_text() == "ONE two":
            return None
        finding = "does not read back what was just written"
    except OSError as error:
        finding = f"can't {doing} ({error.strerror})"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    fix = "Mount it with gcsfuse, s3fs, or `rclone mount --vfs-cache-mode writes`."
    if driver == "rclone":
        fix = "Mount it again with `--vfs-cache-mode writes`."
    return f"{path} is in a bucket that {driver} has mounted, and this mount {finding}. A workdir needs that.\n{fix}"
