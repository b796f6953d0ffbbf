"""What a runner (DeepSpeed's, or torchrun) tells the processes that it starts, and what those do about it."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from threading import current_thread, main_thread

import psutil

from harness.errors import Aborted
from harness.supervising import links
from harness.supervising.servers import Supervisor
from harness.worker.job import Seat


@dataclass
class Launch:
    seat: Seat
    address: links.Address
    starters: dict[str, psutil.Process]  # the launcher and the runner, by those names

    def orphaned(self) -> str | None:
        """DeepSpeed's ranks outlive a killed runner or launcher, so they have to look."""
        for name, process in self.starters.items():
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    continue
            return f"its {name} (pid {process.pid}) was killed"
        return None

    def check(self) -> None:
        if cause := self.orphaned():
            raise Aborted(f"Rank {self.seat.rank} is stopping: {cause}.")


def find_launch() -> Launch | None:
    """This process's place, if a runner started it."""
    variables = os.environ
    if not all(name in variables for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")):
        return None
    size, launcher = int(variables["WORLD_SIZE"]), _launcher()
    local_size = int(variables.get("LOCAL_SIZE") or variables.get("LOCAL_WORLD_SIZE") or size)
    one_machine = local_size == size
    seat = Seat(
        rank=int(variables["RANK"]),
        size=size,
        local_rank=int(variables["LOCAL_RANK"]),
        local_size=local_size,
        bound=sys.platform == "linux" and os.sched_getaffinity(0) != os.sched_getaffinity(launcher.pid),
        lead_host="127.0.0.1" if one_machine else variables["MASTER_ADDR"],
    )
    starters = {"launcher": launcher}
    if "deepspeed.launcher.launch" in launcher.cmdline() and (runner := launcher.parent()):
        starters["runner"] = runner
    if one_machine and sys.platform == "linux":
        return Launch(seat, f"harness-{os.getuid()}-{launcher.pid}-{launcher.create_time():.0f}", starters)
    # torchrun keeps its own store on MASTER_PORT.
    return Launch(seat, (seat.lead_host, int(variables["MASTER_PORT"]) + 1), starters)


def follow(launch: Launch, patience_s: float = links.JOIN_TIMEOUT_S) -> int:
    """Supervise this rank's workers for the lead. Returns the exit code."""
    with terminated_as_error(launch.seat.rank):
        lead = links.join(launch.address, launch.seat.rank, patience_s, launch.check)
        seat = replace(launch.seat, interface=links.interface_of(lead.connection))
        code = Supervisor(lead, seat, launch.orphaned).serve()
    if code is None:
        launch.check()
        raise Aborted(f"Rank {seat.rank} is stopping: it has lost rank 0, which was killed or is out of reach.")
    # A launcher kills all its ranks once one fails, and rank 0 may have more to print.
    return 0 if seat.rank == seat.local_rank else code


def main(argv: list[str]) -> int:
    """What our own runner starts on each rank. The lead is listening already, or is dead."""
    launch = find_launch()
    assert launch
    # The runner has replaced it with 0..N-1, which are not the GPUs that the user chose.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if len(argv) > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = argv[1]
    try:
        return follow(replace(launch, address=argv[0]), patience_s=0)
    except Aborted as error:
        print(error, file=sys.stderr)
        return 1


@contextmanager
def terminated_as_error(rank: int) -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into Aborted, so that rows get written and children get stopped."""
    if current_thread() is not main_thread():
        yield
        return

    def abort(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # launchers send it more than once
        raise Aborted(f"Rank {rank}'s supervisor was ended by {signal.Signals(number).name}.")

    # nohup ignores SIGHUP, and a caller's own handler is theirs to keep.
    ours = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in ours:
        signal.signal(number, abort)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)


def _launcher() -> psutil.Process:
    """The nearest ancestor that is no rank itself: there may be a shell script in between."""
    ancestors = psutil.Process().parents()
    for process in ancestors:
        try:
            if "LOCAL_RANK" not in process.environ():
                return process
        except psutil.AccessDenied:
            return process
    return ancestors[0] if ancestors else psutil.Process()
