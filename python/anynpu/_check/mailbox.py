"""How the processes of a run hand in their notes: as lines of a file, whose folder they inherit."""

import contextlib
import json
from pathlib import Path

from anynpu._check.findings import Notes

VARIABLE = "_ANYNPU_CHECK_DIRECTORY"
_FILE = "notes"


def post(directory: Path, notes: Notes) -> None:
    """Appends in one write. Its first newline ends what a killed process may have left."""
    # A process may outlive the run.
    with contextlib.suppress(FileNotFoundError), open(directory / _FILE, "ab", buffering=0) as file:
        file.write(f"\n{json.dumps(notes)}\n".encode())


class Reader:
    def __init__(self, directory: Path) -> None:
        self._path = directory / _FILE
        self._offset = 0

    def take(self) -> list[Notes]:
        """The notes that are new since the last call."""
        notes = []
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with contextlib.suppress(ValueError):
                    notes.append(json.loads(line))
        return notes
