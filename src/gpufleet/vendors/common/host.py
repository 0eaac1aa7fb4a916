"""Reads the machine that the node examines. Every read passes through here, so that it can be recorded and replayed."""

import os
import stat
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

# What JSON can hold. An empty answer means that the thing is absent.
Answer = TypeVar("Answer")
_MAX_LINKS = 40


class Host:
    """Takes paths as the host itself spells them. `root` is where this process sees the host's root directory."""

    # The answers so far, for a host that keeps them.
    answers: dict[str, Any] | None = None

    def __init__(self, root: Path) -> None:
        self.root = root

    def ask(self, question: str, find_out: Callable[[], Answer | None]) -> Answer | None:
        return find_out()

    async def ask_and_wait(self, question: str, find_out: Callable[[], Awaitable[Answer]]) -> Answer | None:
        return await find_out()

    def mounted(self, path: str) -> Path:
        """Returns the path at which this process can open a file of the host."""
        return self.root / path.lstrip("/")

    def text(self, path: str) -> str:
        """Returns a file's text, stripped. It is empty if the file cannot be read."""
        return self.ask(f"read {path}", lambda: self._read(path).decode(errors="replace").strip()) or ""

    def first_bytes(self, path: str, count: int) -> bytes:
        return bytes.fromhex(self.ask(f"first bytes of {path}", lambda: self._read(path, count).hex()) or "")

    def link(self, path: str) -> str:
        """Returns what a symbolic link points to, or nothing for any other file."""

        def find_out() -> str:
            with suppress(OSError):
                return str(PurePosixPath(os.readlink(f"{self.root}/{path}")))  # noqa: PTH115
            return ""

        return self.ask(f"link {path}", find_out) or ""

    def exists(self, path: str) -> bool:
        return bool(self.ask(f"exists {path}", lambda: os.path.exists(f"{self.root}/{path}")))  # noqa: PTH110

    def device_number(self, path: str) -> tuple[int, ...]:
        """Returns the major and minor number of a character device, or nothing for any other file."""

        def find_out() -> list[int]:
            with suppress(OSError):
                if stat.S_ISCHR((status := self.mounted(path).stat()).st_mode):
                    return [os.major(status.st_rdev), os.minor(status.st_rdev)]
            return []

        return tuple(self.ask(f"device number of {path}", find_out) or ())

    def names(self, directory: str, pattern: str = "*") -> list[str]:
        """Returns the sorted entries of a directory that match a pattern."""

        def find_out() -> list[str]:
            with suppress(OSError):
                return sorted(entry.name for entry in self.mounted(directory).glob(pattern))
            return []

        return self.ask(f"list {directory}/{pattern}", find_out) or []

    def locate(self, path: str, within: str = "/") -> str:
        """Returns the real path of a file below `within`, or nothing if there is no such file.

        Links are followed as for a process whose root is `within`. The kernel would follow an absolute link out
        of the mounted host root and into our own container.
        """
        # Each prepare of a claim comes here, and strings are several times faster than pathlib.
        top, pending, links = _parts(within), _parts(path), 0
        found = top
        while pending and links <= _MAX_LINKS:
            part = pending.pop(0)
            if part == "..":
                found = found if found == top else found[:-1]
            elif target := self.link("/" + "/".join([*found, part])):
                links += 1
                pending[:0] = _parts(target)
                found = top if target.startswith("/") else found
            else:
                found = [*found, part]
        real = "/" + "/".join(found)
        return real if not pending and self.exists(real) else ""

    def _read(self, path: str, count: int = -1) -> bytes:
        with suppress(OSError), self.mounted(path).open("rb") as file:
            return file.read(count)
        return b""


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


class RecordingHost(Host):
    """Keeps every answer that is not empty."""

    answers: dict[str, Any]

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.answers = {}

    def ask(self, question: str, find_out: Callable[[], Answer | None]) -> Answer | None:
        return self._keep(question, find_out())

    async def ask_and_wait(self, question: str, find_out: Callable[[], Awaitable[Answer]]) -> Answer | None:
        return self._keep(question, await find_out())

    def _keep(self, question: str, answer: Answer) -> Answer:
        if answer:
            self.answers[question] = answer
        return answer


class ReplayedHost(Host):
    """Answers from a recording. It opens no file and runs no program of this machine."""

    answers: dict[str, Any]

    def __init__(self, root: Path, answers: dict[str, Any]) -> None:
        super().__init__(root)
        self.answers = answers

    def ask(self, question: str, find_out: Callable[[], Answer | None]) -> Answer | None:
        return self.answers.get(question)

    async def ask_and_wait(self, question: str, find_out: Callable[[], Awaitable[Answer]]) -> Answer | None:
        return self.answers.get(question)
