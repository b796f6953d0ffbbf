"""The lead's view of some ranks: it gives them one job at a time, and says who failed and why."""

import re
import secrets
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from harness.channel import Channel, Message, readable
from harness.supervising.links import free_port, give_up_after
from harness.worker.job import Job, remove_leftovers

_GRACE_S = 0.3  # for the first cause to arrive, when its effects on other ranks have come before it
_STOP_S = 4.0  # for a supervisor to answer
_TEARDOWN_S = 120.0  # for a killed worker to end, which takes a while if it holds a large model
_WAITING = re.compile(r" in (\w*all_reduce\w*|barrier|any|broadcast|_meet|new_group)\n")
_SECOND_HAND = re.compile(r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError")


class WorkerFailure(Exception):
    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind  # error, input, unsupported, oom, disk, crash, timeout or lost


class Watcher(Protocol):
    def phase(self, name: str) -> None: ...

    def log(self, rank: int, text: str) -> None: ...


@dataclass
class _Rank:
    number: int
    channel: Channel
    results: list[Any] = field(default_factory=list)
    error: Message | None = None
    exit: Message | None = None
    lost: str | None = None
    last_line: str = ""
    stopping: bool = False

    @property
    def ended(self) -> bool:
        return bool(self.exit or self.lost)

    @property
    def failed(self) -> bool:
        return bool(self.error or self.lost or (self.exit and self.exit["code"]))


class Crew:
    def __init__(self, channels: list[Channel], alone: bool = False) -> None:
        self.channels = channels
        self.broken = False  # a supervisor is gone, so these ranks can run nothing more
        self._alone = alone  # its one supervisor works by itself, whatever seat it has under a runner

    def warm(self, python: str) -> None:
        """Have the imports start now."""
        for channel in self.channels:
            channel.send("warm", python=python)

    def run(self, job: Job, watcher: Watcher, on_step: Callable[[int, list[Any]], None]) -> None:
        """Call `on_step` with each step's index and every rank's result. Raises WorkerFailure once all have ended."""
        ranks = [_Rank(number, channel) for number, channel in enumerate(self.channels)]
        token, port, done, hung = secrets.token_hex(6), free_port(), 0, False
        for channel in self.channels:
            give_up_after(channel.connection, job.timeout_s)
            channel.connection.settimeout(job.timeout_s)  # a stopped supervisor must not block us in a send
            channel.send("job", job=job, token=token, port=port, alone=self._alone)

        def deliver() -> None:
            nonlocal done
            while all(len(rank.results) > done for rank in ranks):
                done += 1
                on_step(done - 1, [rank.results[done - 1] for rank in ranks])
                for rank in ranks:
                    rank.results[done - 1] = None

        try:
            while not all(rank.ended for rank in ranks) and not any(rank.failed for rank in ranks) and not hung:
                hung = not _listen(ranks, watcher, job.timeout_s, until_progress=True)
                deliver()
            if not hung:
                _listen(ranks, watcher, _GRACE_S)
        finally:
            for rank in ranks:
                if not rank.ended:
                    rank.channel.send("stop", hung=hung)
            _listen(ranks, watcher, _STOP_S)
            _listen([rank for rank in ranks if rank.stopping], watcher, _TEARDOWN_S)
            for rank in ranks:
                if not rank.ended:
                    rank.lost = "its supervisor does not answer, so its machine or the link to it may be down"
            self.broken = any(rank.lost for rank in ranks)
            remove_leftovers(token)
        deliver()
        if done < len(job.steps):
            raise _blame(ranks, job.timeout_s if hung else None)

    def ask(self, job: Job, watcher: Watcher) -> list[Any]:
        """Rank 0's result for each step."""
        answers: list[Any] = []
        self.run(job, watcher, lambda _, results: answers.append(results[0]))
        return answers

    def dismiss(self, code: int) -> None:
        """Say goodbye, and wait for each supervisor to hang up, which it does once its children are gone."""
        for channel in self.channels:
            channel.send("bye", code=code)
        deadline = time.monotonic() + (1 if self.broken else _STOP_S)
        while (open_ones := [one for one in self.channels if not one.closed]) and time.monotonic() < deadline:
            for channel in readable(open_ones, 0.1):
                channel.read()
        for channel in self.channels:
            channel.close()


def _listen(ranks: list[_Rank], watcher: Watcher, seconds: float, until_progress: bool = False) -> bool:
    """Take in messages until all ranks have ended or, if asked, one makes progress. False if time ran out."""
    deadline = time.monotonic() + seconds
    while active := {rank.channel: rank for rank in ranks if not rank.ended}:
        if (left := deadline - time.monotonic()) <= 0:
            return False
        progress = [_take(active[channel], watcher) for channel in readable(active, left)]
        if until_progress and any(progress):
            break
    return True


def _take(rank: _Rank, watcher: Watcher) -> bool:
    """Returns whether any message was progress. Printing is not."""
    messages = rank.channel.read()
    for message in messages:
        match message["event"]:
            case "log":
                watcher.log(rank.number, message["text"])
                rank.last_line = message["text"].strip().rpartition("\n")[2] or rank.last_line
            case "phase" if rank.number == 0:
                watcher.phase(message["name"])
            case "done":
                rank.results.append(message["result"])
            case "error":
                rank.error = message | {"at": time.monotonic()}
            case "exit":
                rank.exit = message
            case "stopping":
                rank.stopping = True
            case "leaving":
                rank.lost = message["cause"]
    if rank.channel.closed:
        rank.lost = rank.lost or "its supervisor was killed, or the link to it is down"
    return rank.channel.closed or any(message["event"] != "log" for message in messages)


def _blame(ranks: list[_Rank], hung_for: float | None) -> WorkerFailure:
    """The first cause. When one rank fails, the others soon fail too, in their next collective."""
    for rank in ranks:
        if rank.lost:
            return WorkerFailure("lost", f"rank {rank.number} was lost: {rank.lost}")
    errors = sorted((rank for rank in ranks if rank.error), key=lambda rank: (rank.error or {})["at"])
    first_hand = [rank for rank in errors if not _SECOND_HAND.search((rank.error or {})["text"])]
    for rank in ranks:
        if rank.exit and rank.exit["code"] and not rank.exit.get("stopped") and not rank.error and not first_hand:
            return _describe_death(rank, rank.exit)
    for rank in first_hand or errors:
        assert rank.error
        kind, text = rank.error["kind"], rank.error["text"]
        return WorkerFailure(kind, text if kind in ("input", "unsupported") else f"rank {rank.number}: {text}")
    if hung_for is None:
        return WorkerFailure("crash", f"rank {min(ranks, key=lambda r: len(r.results)).number} ended before its work")
    stuck = [rank for rank in ranks if not _WAITING.search((rank.exit or {}).get("stack", ""))] or ranks
    return WorkerFailure(
        "timeout",
        f"rank {', '.join(str(rank.number) for rank in stuck)} hung: no progress for timeout_s={hung_for:g}. "
        "The log shows where. If it was only slow, raise timeout_s",
    )


def _describe_death(rank: _Rank, end: Message) -> WorkerFailure:
    who = f"rank {rank.number}'s {end.get('process', 'worker')}"
    if end.get("out_of_memory"):
        return WorkerFailure("oom", f"{who} was killed by the kernel, which ran out of memory")
    if end["code"] < 0:
        return WorkerFailure("crash", f"{who} was killed by {signal.Signals(-end['code']).name}")
    return WorkerFailure("crash", f"{who} exited with code {end['code']}. {rank.last_line[:300]}".strip())
