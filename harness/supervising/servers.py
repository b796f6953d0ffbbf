"""One rank's supervisor: it keeps a fork server for each interpreter, and relays between those and the lead."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import harness
from harness.channel import Channel, Message, channel_pair, readable
from harness.supervising.links import give_up_after
from harness.worker.job import Seat, remove_leftovers

BOOT = str(Path(harness.__file__).with_name("boot.py"))


class Server:
    def __init__(self, python: str) -> None:
        self.channel, far_end = channel_pair()
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            [python, "-u", BOOT, "harness.worker.server", str(far_end.fileno())],
            env=_server_environment(python),
            pass_fds=[far_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._printed,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is the supervisor's to handle
        )
        far_end.close()
        self.ready = False

    def close(self) -> tuple[int, str]:
        """End it, with any worker that it has. Returns its exit code, and the end of what it printed."""
        self.channel.close()
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with self._printed:
            self._printed.seek(0)
            return self._process.wait(), self._printed.read()[-4000:].decode(errors="replace")


def _server_environment(python: str) -> dict[str, str]:
    environment = dict(os.environ)
    if python != sys.executable:
        environment.pop("PYTHONPATH", None)  # another interpreter must not see this one's packages
        environment.pop("PYTHONHOME", None)
    return environment | {
        "PATH": os.pathsep.join([str(Path(python).parent), environment.get("PATH", os.defpath)]),  # for ninja
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check starts CUDA, which a forked child cannot use
    }


class Supervisor:
    def __init__(self, lead: Channel, seat: Seat, orphaned: Callable[[], str | None] = lambda: None) -> None:
        self._lead = lead
        self._seat = seat
        self._orphaned = orphaned  # names the runner or launcher, once that has died
        self._servers: dict[str, Server] = {}
        self._order: Message | None = None
        self._worker: int | None = None

    def serve(self) -> int | None:
        """Work until the lead says goodbye, and return the run's exit code. None: the lead or runner was lost."""
        try:
            while not self._lead.closed:
                channels = {server.channel: python for python, server in self._servers.items()}
                for channel in readable([self._lead, *channels], timeout=1):
                    for message in channel.read():
                        if message["event"] == "bye":
                            return message["code"]
                        if channel is self._lead:
                            self._obey(message)
                        else:
                            self._pass_on(message, self._servers[channels[channel]])
                    if channel.closed and channel in channels:
                        self._bury(channels[channel])
                if cause := self._orphaned():
                    self._lead.send("leaving", cause=cause)
                    break
            return None
        finally:
            for server in self._servers.values():
                server.close()
            self._clean_up()
            self._lead.close()

    def _obey(self, message: Message) -> None:
        if message["event"] == "stop":
            if self._order and (server := self._servers[self._order["job"]["python"]]).ready:
                server.channel.send(**message)
                self._lead.send("stopping")
            elif self._order:  # its server is still importing, and has not been given the job
                self._order = None
                self._lead.send("exit", code=1, stopped=True)
            return
        python = message["python"] if message["event"] == "warm" else message["job"]["python"]
        if python not in self._servers:
            try:
                self._servers[python] = Server(python)
            except OSError as error:
                if message["event"] == "job":
                    self._lead.send("error", kind="input", text=f"python={python} cannot be run: {error.strerror}.")
                    self._lead.send("exit", code=1)
                return
        if message["event"] == "job":
            give_up_after(self._lead.connection, message["job"]["timeout_s"])
            self._order = message | {"seat": asdict(Seat() if message["alone"] else self._seat)}
            if self._servers[python].ready:
                self._servers[python].channel.send(**self._order)

    def _pass_on(self, message: Message, server: Server) -> None:
        if message["event"] == "ready":
            server.ready = True
            if self._order and self._servers[self._order["job"]["python"]] is server:
                server.channel.send(**self._order)
        elif message["event"] == "started":
            self._worker = message["pid"]
        else:
            if message["event"] == "exit":
                self._order = self._worker = None
            self._lead.send(**message)

    def _bury(self, python: str) -> None:
        code, printed = self._servers.pop(python).close()
        if self._order and self._order["job"]["python"] == python:
            self._clean_up()
            self._lead.send("log", text=printed)
            self._lead.send("exit", code=code or 1, process="fork server")

    def _clean_up(self) -> None:
        """What a server would have done, had it not been killed."""
        if self._worker:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._worker, signal.SIGKILL)
        if self._order:
            remove_leftovers(self._order["token"])
        self._order = self._worker = None
