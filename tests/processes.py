"""Starting the harness in the background, and finding what it leaves behind."""

import os
import secrets
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

CLEANUP_S = 10


def wait_until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return found


class Background:
    """A command whose descendants can all be found, even orphans, by a tag in their environment."""

    def __init__(self, *command, env=None, cwd=None):
        self._tag = secrets.token_hex(8)
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed on exit)
        environment = os.environ | (env or {}) | {"TEST_FAMILY": self._tag}
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            cwd=cwd,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        print(self.output)
        self._output.close()

    @property
    def output(self):
        return Path(f"/proc/self/fd/{self._output.fileno()}").read_text()

    def family(self):
        found = psutil.process_iter(["environ"])
        return [one for one in found if (one.info["environ"] or {}).get("TEST_FAMILY") == self._tag]

    def wait_for_call(self, notes, new_tokens, rank=0):
        """The worker of that rank and its scratch folder, once the `faulty` backend has noted such a call."""
        return wait_until(lambda: noted_call(notes, new_tokens, rank) or self._assert_running())

    def assert_all_gone(self, scratch, seconds=CLEANUP_S):
        wait_until(lambda: not self.family(), seconds)
        assert not scratch.exists() and not list(Path("/dev/shm").glob(f"*{scratch.name}*"))

    def _assert_running(self):
        assert self.process.poll() is None, self.output


def noted_call(notes, new_tokens, rank):
    for line in notes.read_text().splitlines() if notes.exists() else []:
        noted_rank, pid, tokens, scratch = line.split()
        if (int(noted_rank), int(tokens)) == (rank, new_tokens):
            return psutil.Process(int(pid)), Path(scratch)
    return None


def starters(worker):
    """A worker's ancestors, by role."""
    return dict(zip(("server", "supervisor", "launcher", "runner"), worker.parents(), strict=False))
