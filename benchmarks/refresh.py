"""Refreshes every report in benchmarks/results/ on an H100, and then the tables that show them.

Each report has a process. They all import, compile and warm up side by side, and then take turns with the machine.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from refresh_jobs import JOBS, Job

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path("benchmarks", "results")
SCRATCH = Path("build", "results")  # the logs, and the reports of jobs that failed


def _serve(job: Job, output: Path, log: Path, pipe: Connection) -> None:
    os.setpgrp()  # so that its compilers can be stopped with it
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)

    def wait_for_turn() -> None:
        pipe.send("ready")
        pipe.recv()

    sys.exit(job.run(output, wait_for_turn))


class Worker:
    def __init__(self, name: str, job: Job, scratch: Path) -> None:
        self.output, self.log = scratch / job.file, scratch / f"{name}.log"
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, self.output, self.log, theirs))
        self._process.start()
        theirs.close()

    def wait_until_ready(self, deadline: float) -> str | None:
        """Returns what went wrong, as `run` does."""
        if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
            return "its warm-up took too long"
        try:
            self._pipe.recv()
        except EOFError:
            return "it ended in its warm-up"
        return None

    def run(self, seconds: float) -> str | None:
        with contextlib.suppress(OSError):  # it has ended, as its exit code will say
            self._pipe.send("go")
        self._process.join(seconds)
        if self._process.exitcode is None:
            return "it took too long"
        if self._process.exitcode != 0:
            return f"its exit code is {self._process.exitcode}"
        return None if self.output.exists() else "it wrote no report"

    def stop(self) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def _archive(path: Path, root: Path, members: Sequence[Path]) -> None:
    unfinished = path.with_name(f"{path.name}.unfinished")
    with tarfile.open(unfinished, "w:gz") as archive:
        for member in members:
            archive.add(root / member, member)
    unfinished.replace(path)


def refresh(
    jobs: Mapping[str, Job], root: Path, seconds: float, archive: Path | None, may_time: Callable[[], bool]
) -> list[str]:
    """Replaces the report of each job that succeeds, and returns the names of the others."""
    shutil.rmtree(root / SCRATCH, ignore_errors=True)
    (root / SCRATCH).mkdir(parents=True)
    began = time.monotonic()
    workers: dict[str, Worker] = {}
    refreshed: list[Path] = []
    failed: list[str] = []

    def say(text: str) -> None:
        print(f"{time.monotonic() - began:4.0f} s  {text}", flush=True)

    def finish(name: str, failure: str | None) -> None:
        worker = workers.pop(name)
        worker.stop()
        if failure is None:
            refreshed.append(RESULTS / jobs[name].file)
            shutil.move(worker.output, root / refreshed[-1])
            say(f"{name}: wrote {refreshed[-1]}")
        else:
            failed.append(name)
            last_lines = worker.log.read_text(errors="replace").splitlines()[-8:] if worker.log.exists() else []
            say("\n    ".join([f"{name} FAILED: {failure}. {worker.log} ends:", *last_lines]))
        if archive:
            _archive(archive, root, [*refreshed, SCRATCH])

    try:
        for name, job in jobs.items():
            workers[name] = Worker(name, job, root / SCRATCH)
        for name, worker in list(workers.items()):
            if failure := worker.wait_until_ready(began + seconds):
                finish(name, failure)
        say("warmed up")
        while not may_time():
            time.sleep(0.1)
        say("timing")
        for name, worker in list(workers.items()):
            finish(name, worker.run(seconds))
    finally:
        for worker in workers.values():
            worker.stop()
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"some of {', '.join(JOBS)}, in order (default: all)")
    parser.add_argument("--wait-for", type=Path, metavar="FILE", help="warm up, but time nothing before FILE exists")
    parser.add_argument("--archive", type=Path, metavar="FILE", help="keep a .tar.gz of the new reports and the logs")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for the warm-up, and for each report")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(JOBS):
        parser.error(f"no report is named {unknown.pop()!r}; choose from {', '.join(JOBS)}")
    if not arguments.timeout > 0:
        parser.error(f"--timeout is {arguments.timeout}; give a positive number of seconds")
    if arguments.archive and (arguments.archive.is_dir() or not arguments.archive.parent.is_dir()):
        parser.error(f"--archive is {arguments.archive}; name a file in a folder that exists")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the workers are stopped too
    jobs = {name: JOBS[name] for name in arguments.only or JOBS}
    may_time = arguments.wait_for.exists if arguments.wait_for else lambda: True
    failed = refresh(jobs, ROOT, arguments.timeout, arguments.archive, may_time)
    if len(failed) == len(jobs):
        return 1
    published = subprocess.call([sys.executable, ROOT / "benchmarks" / "report.py", "--publish"])
    if failed:
        print(f"These failed, so their reports are as they were: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else published


if __name__ == "__main__":
    sys.exit(main())
