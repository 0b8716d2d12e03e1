"""Lets jobs on one GPU prepare side by side, and time one at a time."""

import fcntl
import tempfile
from pathlib import Path

HELP = "a file to lock while timing, which other jobs hold while they run"


class TimingLock:
    """Shared from the start, and held until the process ends."""

    def __init__(self, path: Path | None) -> None:
        self.file = path.open("w") if path else tempfile.TemporaryFile("w")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_SH)

    def wait_for_the_others(self) -> None:
        fcntl.flock(self.file, fcntl.LOCK_EX)
