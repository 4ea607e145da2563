"""A file that grows by lines while the job runs."""

import os

from adaptrain._notices import tell

# A job that starts again after shutdown() adds to its files.
_begun: set[str] = set()


class LineFile:
    """Raises OSError if it cannot be made. Later faults cost the file, and not the job."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._is_broken = False
        self.is_new = self._path not in _begun or not os.path.exists(self._path)
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        open(self._path, "w" if self.is_new else "a").close()
        _begun.add(self._path)

    def append(self, line: str) -> None:
        if self._is_broken:
            return
        try:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(line + "\n")
        except OSError as error:
            self._is_broken = True
            tell(f"{self._path} ends early: {error}")
