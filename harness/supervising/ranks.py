"""The crews that a sweep runs on: this process alone, the ranks of an outer runner, or ranks that it starts."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from threading import Thread

from harness.channel import channel_pair
from harness.supervising import links
from harness.supervising.crew import Crew, WorkerFailure
from harness.supervising.launch import Launch
from harness.supervising.servers import BOOT, Supervisor
from harness.worker.job import Seat


def runner_refusal() -> str | None:
    if find_spec("deepspeed") is None:
        return "Several ranks start through DeepSpeed's runner, which is not installed.\nUse ranks=1, or torchrun."
    return None


class Ranks:
    """The lead's own supervisor is a thread that speaks as the others do, so that one code path serves all."""

    def __init__(self, launch: Launch | None) -> None:
        self._runners: dict[int, _Runner] = {}
        seat, followers = Seat(), []
        if launch and launch.seat.size > 1:
            with links.listen(launch.address) as listener:
                followers = links.gather(listener, range(1, launch.seat.size), launch.check)
            # The last rank is on another machine, if any is.
            seat = replace(launch.seat, interface=links.interface_of(followers[-1].connection))
        own, far_end = channel_pair()
        supervisor = Supervisor(far_end, seat, launch.orphaned) if launch else Supervisor(far_end, seat)
        Thread(target=supervisor.serve, name="harness supervisor", daemon=True).start()
        self.local = Crew([own], alone=True)
        self._outer = Crew([own, *followers]) if launch else None

    def prepare(self, count: int, python: str) -> None:
        """Start what the first cell will need, while planning goes on."""
        if self._outer:
            self._outer.warm(python)
        elif count > 1 and not runner_refusal():
            self._runners[count] = _Runner(count)

    def crew(self, count: int) -> Crew:
        if self._outer:
            return self._outer
        if count == 1:
            return self.local
        if count in self._runners and self._runners[count].broken:
            self._runners.pop(count).close()
        if count not in self._runners:
            self._runners[count] = _Runner(count)
        return self._runners[count].crew()

    def settle(self) -> None:
        """Wait for what `prepare` started, so that it is not still importing during another cell's samples."""
        for runner in self._runners.values():
            with suppress(WorkerFailure):  # the cell that needs it tries again, and reports the failure
                runner.crew()

    @property
    def lost(self) -> bool:
        """Whether a rank is gone that we did not start, and so cannot replace."""
        return self.local.broken or bool(self._outer and self._outer.broken)

    def close(self, code: int) -> None:
        for runner in self._runners.values():
            runner.close()
        (self._outer or self.local).dismiss(code)


class _Runner:
    """DeepSpeed's runner, with a supervisor on each rank. It lasts for the whole sweep."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._crew: Crew | None = None
        address = f"harness-{secrets.token_hex(8)}"
        self._listener = links.listen(address)
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        chosen_gpus = [os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ]
        options = ["--hostfile", os.devnull, "--num_gpus", str(count), "--master_port", str(links.free_port())]
        program = ["--no_local_rank", BOOT, "harness.supervising.launch", address, *chosen_gpus]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from deepspeed.launcher.runner import main; main()", *options, *program],
            env=os.environ | {"DS_ACCELERATOR": "cpu"},  # it only starts processes; workers choose their own
            stdin=subprocess.DEVNULL,
            stdout=self._printed,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # signalling the runner alone would leave its ranks running
        )

    @property
    def broken(self) -> bool:
        return self._process.poll() is not None or bool(self._crew and self._crew.broken)

    def crew(self) -> Crew:
        if self._crew is None:
            with self._listener:
                self._crew = Crew(links.gather(self._listener, range(self._count), self._check))
        return self._crew

    def close(self) -> None:
        if self._crew:
            self._crew.dismiss(0)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._listener.close()
        self._printed.close()

    def _check(self) -> None:
        if self._process.poll() is not None:
            self._printed.seek(0)
            last = self._printed.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise WorkerFailure("lost", f"DeepSpeed's runner ended with code {self._process.returncode}: {last[:300]}")
