"""Runs fuzz cases in child_pid processes, so that a crash or a hang is one more outcome."""

import mmap
import os
import resource
import signal
import traceback

import numpy as np

AGREES = "agrees"
REFUSED = "refused"
DIFFERS = "differs"
RAISES = "raises"
CRASHES = "crashes"
HANGS = "hangs"
GENERATOR_FAILS = "generator fails"
OUTCOMES = (AGREES, REFUSED, DIFFERS, RAISES, CRASHES, HANGS, GENERATOR_FAILS)
PASSING_OUTCOMES = (AGREES, REFUSED)
MEMORY_LIMIT_BYTES = 8 << 30
_CASES_PER_PROCESS = 200
_PENDING = -1


def run_cases(generate, check, seeds, timeout_seconds=60):
    """Return the outcome of `check(generate(seed))` by seed.

    `check` returns an outcome, returns `None` for agreement, or raises.
    """
    codes = np.frombuffer(mmap.mmap(-1, len(seeds)), np.int8)
    codes[:] = _PENDING
    while (indices := np.flatnonzero(codes == _PENDING)[:_CASES_PER_PROCESS]).size:
        if not (child_pid := os.fork()):
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES,) * 2)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            for index in indices:
                signal.alarm(timeout_seconds)
                for outcome in _run_case(generate, check, seeds[index]):
                    codes[index] = OUTCOMES.index(outcome)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGALRM:
            last_started = indices[codes[indices] != _PENDING][-1]
            if OUTCOMES[codes[last_started]] == CRASHES:
                codes[last_started] = OUTCOMES.index(HANGS)
    return {seed: OUTCOMES[code] for seed, code in zip(seeds, codes, strict=True)}


def _run_case(generate, check, seed):
    """Before each phase, yield the outcome that stands if the process ends during it."""
    yield GENERATOR_FAILS
    try:
        case = generate(seed)
    except Exception:
        _print_exception(seed)
        return
    yield CRASHES
    try:
        yield check(case) or AGREES
    except Exception as error:
        _print_exception(seed)
        yield DIFFERS if isinstance(error, AssertionError) else RAISES


def _print_exception(seed):
    print(f"seed {seed}:", traceback.format_exc(-3), flush=True)
