"""What the user sees on stderr while a sweep runs, and the logs that take the libraries' noise."""

import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from harness.redaction import redact
from harness.terminal import plain

LOG_BYTES = 2**24  # for each worker; a library stuck in a loop must not fill the disk


class Display:
    """A bar in a terminal, and otherwise a line for each phase. It is drawn only when a worker reports, and so
    needs no thread that would wake during a sample."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("", total=None)
        self._bar.start()
        self._started, self._done, self._total = 0.0, 0, 0
        self._shown = ""
        self.subject = ""

    def begin(self, total: int) -> None:
        self._started, self._total = time.monotonic(), total

    def advance(self) -> None:
        self._done += 1

    def phase(self, name: str) -> None:
        text = plain(f"{self.subject}: {name}" if self.subject else name).replace("\n", " ")
        if text == self._shown:
            return
        self._shown = text
        if self._done and self._done < self._total:
            left = (time.monotonic() - self._started) / self._done * (self._total - self._done)
            text += f" (about {timedelta(seconds=round(left))} left)"
        if self._bar.disable:
            self.say(f"[{self._done}/{self._total}] {text}" if self._total else text)
        self._bar.update(self._task, description=text, completed=self._done, total=self._total or None, refresh=True)

    def say(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal or a full disk is no reason to lose the sweep
            print(plain(text), file=sys.stderr, flush=True)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


class Log:
    """Watches one job: phases go to the display, and what its ranks print goes to one file, free of secrets."""

    def __init__(self, display: Display, path: Path | None) -> None:
        self.phase = display.phase
        self._path = path
        self._unfinished: dict[int, str] = {}  # a secret may be split between two reads
        self._written = 0

    def log(self, rank: int, text: str) -> None:
        lines, _, rest = (self._unfinished.get(rank, "") + text).replace("\r", "\n").rpartition("\n")
        self._unfinished[rank] = rest[-(2**16) :]
        if lines:
            self.write("".join(f"[rank {rank}] {line}\n" for line in lines.split("\n")))

    def write(self, text: str) -> None:
        if self._path and self._written < LOG_BYTES:
            with suppress(OSError):  # a full disk is reported when a row cannot be written
                self._path.parent.mkdir(exist_ok=True)
                with self._path.open("a", encoding="utf-8", errors="replace") as file:
                    self._written += file.write(redact(text))

    def close(self) -> None:
        for rank in list(self._unfinished):
            self.log(rank, "\n")
