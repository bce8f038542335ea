"""Lets tests share a workdir that took a minute to make, while each starts from the same state."""

import shutil
import tempfile


class Snapshot:
    """A folder as it is now, and the `result` that led there. It returns to its own path, which the metadata names."""

    def __init__(self, folder, result=None):
        self.folder, self.result = folder, result
        self._copy = shutil.copytree(folder, tempfile.mkdtemp(dir=folder.parent), symlinks=True, dirs_exist_ok=True)

    def restore(self):
        shutil.rmtree(self.folder)
        shutil.copytree(self._copy, self.folder, symlinks=True)
        return self.result
