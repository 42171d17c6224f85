"""Runs the cases whose names contain the first argument, or else all. `software-cuda.sh --validate` starts this."""

import multiprocessing
import os
import re
import sys
import tempfile

from .cases import CASES, RIGHT, WRONG, Case
from .cuda import Context, DriverError
from .problems import Bench


class StaleCase(Exception):
    """Triton's PTX no longer has what the case is about."""


def edited(case: Case, ptx: str) -> str:
    if missing := [name for name in case.instructions if name not in ptx]:
        raise StaleCase(f"the PTX has no {missing}")
    if case.fault is None:
        return ptx
    ptx, count = re.subn(*case.fault, ptx)
    if count == 0:
        raise StaleCase(f"the PTX has no {case.fault[0]}")
    return ptx


def outcome(case: Case) -> tuple[str, str]:
    """What came of the case, and what was printed meanwhile."""
    with tempfile.NamedTemporaryFile("r") as findings, tempfile.TemporaryFile("w+") as log:
        os.environ.update(
            SOFTWARE_CUDA_CARD=case.card, SOFTWARE_CUDA_FINDINGS=findings.name, SOFTWARE_CUDA_KEEP_GOING=""
        )
        os.dup2(log.fileno(), sys.stderr.fileno())
        try:
            result = RIGHT if case.run(Bench(Context(), case.card, lambda ptx: edited(case, ptx))) else WRONG
        except (DriverError, StaleCase) as error:
            result = str(error)
        first = re.match(r"software CUDA: ([^:]+):", findings.read())
        log.seek(0)
        return first[1] if first else result, log.read()


def check(case: Case) -> None:
    result, log = outcome(case)
    verdict = f"ok: {result}" if result == case.outcome else f"FAILED: {result}, and not {case.outcome}\n{log}"
    sys.stdout.write(f"{case.card:8} {case.name:45} {verdict}\n")
    sys.exit(result != case.outcome)


def main() -> None:
    chosen = [case for case in CASES if "".join(sys.argv[1:2]) in case.name]
    if not chosen:
        sys.exit("error: no case has such a name")
    # A process has one kind of card, and a fault ends its context. So each case gets a process of its own.
    processes = [multiprocessing.get_context("fork").Process(target=check, args=(case,)) for case in chosen]
    width = os.cpu_count() or 1
    for nth, process in enumerate(processes):
        if nth >= width:
            processes[nth - width].join()
        process.start()
    for process in processes:
        process.join()
    if failed := [f"{case.name} ({case.card})" for case, process in zip(chosen, processes) if process.exitcode]:
        sys.exit(f"error: these cases failed: {', '.join(failed)}")
    print(f"All {len(chosen)} cases passed.")


main()
