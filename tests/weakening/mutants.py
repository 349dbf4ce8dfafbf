"""Weakens the trusted code in one place at a time, and lists the weakenings that no test notices.

    python -m tests.weakening.mutants [PART_OF_A_NAME ...]

A mutant either tightens what one function returns by 1e-9 of itself, or turns one allowance for rounding
inward. Each runs in a fork, against the exact cases of this folder. An allowance is for a worst case that
inputs seldom reach, so this shows that it acts on a figure, and not that it is large enough.
"""

import argparse
import os
import signal
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol

from tests.weakening import bounds, terms
from tests.weakening.source import exchanged, reaching

FOLDER = Path(__file__).parent
OPTIONS = ["-xqqs", "--tb=no", "--no-summary", "-p", "no:cacheprovider"]
SECONDS = 120


def mutants():
    """Each is noticed if one of its forms is. An allowance that is a constant is turned where it is used."""
    for name, place in terms.terms().items():
        if place.function:
            yield name, place, [terms.turned_inward(place.node, amount) for amount in terms.AMOUNTS]
    yield from ((name, place, [new]) for name, place, new in bounds.bounds())


def fails_in_a_fork(fails):
    if not (child := os.fork()):
        try:
            signal.alarm(SECONDS)
            os._exit(int(fails()))
        except BaseException:
            traceback.print_exc()
        os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1), "the mutant could not be run"
    return bool(status)


class Run:
    """A pytest plugin that takes the place of the loop over tests."""

    def __init__(self, chosen):
        self.chosen, self.noticed, self.running = chosen, {}, None

    def record(self, name, fails):
        self.running = name
        self.noticed[name] = fails_in_a_fork(fails)
        if not self.noticed[name]:
            print("Survived:", name, file=sys.stderr)

    def pytest_runtest_makereport(self, call):
        """A mutant that only breaks the code would say nothing about the tests."""
        if call.excinfo and call.excinfo.typename not in ("AssertionError", "Unproved", "NoBound"):
            print(f"Crashed: {self.running}: {call.excinfo.exconly()}", file=sys.stderr)

    def pytest_runtestloop(self, session):
        reached, seconds = defaultdict(list), {}
        for item in session.items:
            start = time.process_time()
            with reaching() as functions:
                if not passes(item):
                    pytest.exit(f"{item.nodeid} fails without a mutant.")
            seconds[item] = time.process_time() - start
            for function in functions:
                reached[function].append(item)
        for name, place, forms in self.chosen:
            items = sorted(reached[place.module, place.function], key=seconds.get)
            self.record(name, lambda p=place, fs=forms, i=items: any(fails_when_run(p, new, i) for new in fs))
        return True


def passes(item):
    return not any(report.failed for report in runtestprotocol(item, log=False))


def fails_when_run(place, new, items):
    with exchanged(place, new, *bounds.HELPERS, *terms.HELPERS):
        return not all(map(passes, items))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""])
    parts = parser.parse_args().parts
    run = Run(chosen := [each for each in mutants() if any(part in each[0] for part in parts)])
    torch.set_num_threads(1)
    if pytest.main([*OPTIONS, str(FOLDER / "test_exact.py")], plugins=[run]):
        return 2
    noticed = sum(run.noticed.values())
    print(f"{noticed} of {len(chosen)} mutants were noticed.")
    return int(noticed < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
