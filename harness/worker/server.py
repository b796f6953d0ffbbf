"""The fork server. It pays for the imports once, gives each job a fresh child, and cleans up after it."""

import ctypes
import faulthandler
import importlib
import os
import re
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from harness.channel import Channel, Message, channel_pair, readable
from harness.importing import lasting_imports
from harness.worker.job import remove_leftovers

_PR_SET_PDEATHSIG = 1


def main(argv: list[str]) -> int:
    supervisor = Channel(socket.socket(fileno=int(argv[0])))
    if sys.platform == "linux":  # elsewhere it is not safe to fork once torch is imported
        cores = os.sched_getaffinity(0)
        with lasting_imports(), suppress(Exception):  # the worker meets the same error, and reports it
            importlib.import_module("harness.worker.main")
        os.sched_setaffinity(0, cores)  # with OMP_PROC_BIND, importing torch has pinned this thread to one
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that a running child is cleaned up
    signal.signal(signal.SIGCHLD, lambda *_: None)  # only a handled signal writes to the wake-up socket
    supervisor.send("ready")
    while not supervisor.closed:
        for message in supervisor.read():
            if message["event"] == "job":
                _Child(message, supervisor).watch()
    return 0


class _Child:
    """One worker, from its fork to the report of how it ended."""

    def __init__(self, order: Message, supervisor: Channel) -> None:
        self.order = order
        self.supervisor = supervisor
        self.events, far_end = channel_pair()
        self.output, output_end = os.pipe()
        self.status: int | None = None
        self.oom_kills = _oom_kills()
        server = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            supervisor.close()
            _become_worker(order, far_end, output_end, server)
        far_end.close()
        os.close(output_end)

    def watch(self) -> None:
        self.supervisor.send("started", pid=self.pid)
        alarm, bell = socket.socketpair()
        bell.setblocking(False)
        signal.set_wakeup_fd(bell.fileno())
        stop, stack = None, ""
        try:
            stop = self._relay(alarm)
            if stop and stop.get("hung") and self._alive():
                os.kill(self.pid, signal.SIGUSR1)
                time.sleep(0.5)
                stack = self._drain()
        finally:
            signal.set_wakeup_fd(-1)
            stopped = self._alive()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)  # with any compilers that it started
            if stopped:
                os.kill(self.pid, signal.SIGKILL)  # it may not have made its group yet
                self.status = os.waitpid(self.pid, 0)[1]
            code = os.waitstatus_to_exitcode(self.status or 0)
            # After a clean end, other ranks may still be using the shared folder.
            if code or self.order["seat"]["local_rank"] == 0:
                remove_leftovers(self.order["token"])
        self._drain()
        os.close(self.output)
        for end in (alarm, bell, self.events):
            end.close()
        out_of_memory = code == -signal.SIGKILL and not stopped and _oom_kills() > self.oom_kills
        self.supervisor.send("exit", code=code, stopped=stopped, stack=stack, out_of_memory=out_of_memory)

    def _relay(self, alarm: socket.socket) -> Message | None:
        """Pass on what the worker says until it ends, or until the supervisor leaves or says stop."""
        sources = {alarm, self.supervisor, self.events, self.output}
        while self._alive() and not self.supervisor.closed:
            for source in readable(sources):
                if source is alarm:
                    alarm.recv(1024)
                elif source is self.supervisor:
                    for message in self.supervisor.read():
                        return message
                elif self._forward(source) is None:
                    sources.remove(source)
        return None

    def _forward(self, source: Channel | int) -> str | None:
        """Returns the text that the worker printed, or None at the end of the stream."""
        if isinstance(source, Channel):
            for message in source.read():
                self.supervisor.send(**message)
            return None if source.closed else ""
        text = os.read(source, 2**16).decode(errors="replace")
        if text:
            self.supervisor.send("log", text=text)
        return text or None

    def _drain(self) -> str:
        printed = ""
        for source in (self.events, self.output):
            while readable([source], 0) and (text := self._forward(source)) is not None:
                printed += text
        return printed

    def _alive(self) -> bool:
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = ended[1]
        return self.status is None


def _become_worker(order: Message, events: Channel, output: int, server: int) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            with suppress(OSError):  # when memory runs out, the kernel should take this process and no other
                Path("/proc/self/oom_score_adj").write_text("1000")
        if os.getppid() == server:
            code = importlib.import_module("harness.worker.main").work(order, events)
    except BaseException as error:
        traceback.print_exc()
        events.send("error", kind="error", text=f"{type(error).__name__}: {error}")
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


def _oom_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
