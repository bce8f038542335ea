"""Every release, also those that `clean` has removed.

A release happens when its folder appears in the serving folder, and is copied to the log afterwards. So reading merges
the two, and the next command that writes catches up on whatever a kill left out.
"""

from pathlib import Path

from maskline.modules.releases.serving_folder import Release, last_release, note_last_release, releases_in
from maskline.pipeline.metadata.logs import Log, release_name


class ReleaseLog:
    def __init__(self, log: Log, serving: Path) -> None:
        self._log, self._serving = log, serving

    def all(self) -> list[Release]:
        """Oldest first."""
        merged = {release_name(own): own for own in (*self._log.releases(), *releases_in(self._serving))}
        return sorted(merged.values(), key=lambda release: (release.version, release.time))

    def restore_last_release(self) -> None:
        """That second copy shows a deleted rollback. A kill may have lost it, and Maskline 0.1 kept none."""
        newest, last = max(self.all(), key=lambda release: release.time, default=None), last_release(self._serving)
        if newest and (last is None or last.time < newest.time):
            note_last_release(self._serving, newest)

    def catch_up(self) -> None:
        recorded = set(map(release_name, self._log.releases()))
        for release in releases_in(self._serving):
            if release_name(release) not in recorded:
                self._log.add_release(release)
