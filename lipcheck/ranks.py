"""Shares work among the ranks of a `torchrun` job. A process that has joined none is the only rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from lipcheck.errors import LipcheckError, UsageError
from lipcheck.progress import track

if TYPE_CHECKING:
    from torch.distributed import Store

Result = TypeVar("Result")

_place = ContextVar("place", default=(0, 1))


@dataclass(frozen=True)
class Job(Generic[Result]):
    cost: float
    run: Callable[[], Result]


def rank() -> int:
    """Every rank ends with the same results, and rank 0 alone reports them and writes files."""
    return _place.get()[0]


def rank_count() -> int:
    return _place.get()[1]


def exchange(value: Result) -> list[Result]:
    """Every rank's value, in the order of the ranks. All of them must call it, equally often."""
    values = [value] * rank_count()
    if len(values) > 1:
        import torch.distributed as dist

        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:
            raise LipcheckError(
                "Another rank stopped before it had finished. See its log, and run again."
            ) from error
    return values


def require_alike(facts: Mapping[str, object]) -> None:
    """Shares of a proof add up only if they are about the same thing. Every rank raises, or none."""
    first, *others = exchange(dict(facts))
    for number, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UsageError(
                f"Ranks 0 and {number} differ in the {names[0]}, so they cannot share work. "
                "Give every rank the same files, and the same version of lipcheck."
            )


@contextmanager
def among_ranks(store: Store, own: int, count: int) -> Iterator[None]:
    """Share work with the other ranks that meet at `store`.

    Only a command that every rank runs may ask for this. A library call made by one rank of somebody's
    training job would wait for the others for ever.
    """
    import torch.distributed as dist

    # Only what is on the CPU travels between the ranks, so gloo serves GPUs too.
    dist.init_process_group("gloo", store=store, rank=own, world_size=count)
    token = _place.set((own, count))
    try:
        yield
    finally:
        _place.reset(token)
        dist.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """For work that one rank does without the others."""
    token = _place.set((0, 1))
    try:
        yield
    finally:
        _place.reset(token)


def owners(costs: Sequence[float], ranks: int) -> list[int]:
    """Give each job, dearest first, to the rank with the least work so far."""
    loads, chosen = [0.0] * ranks, [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        chosen[job] = loads.index(min(loads))
        loads[chosen[job]] += costs[job]
    return chosen


def run_all(task: str, jobs: Sequence[Job[Result]]) -> list[Result]:
    """Every job's result, on every rank."""
    if rank_count() == 1:
        return [job.run() for job in track(task, jobs)]
    chosen = owners([job.cost for job in jobs], rank_count())
    mine = [index for index, owner in enumerate(chosen) if owner == rank()]
    share: dict[int, Result] | LipcheckError
    try:
        share = {index: jobs[index].run() for index in track(task, mine)}
    except LipcheckError as error:
        share = error
    results: dict[int, Result] = {}
    for other in exchange(share):
        if isinstance(other, LipcheckError):
            raise other
        results |= other
    return [results[index] for index in range(len(jobs))]
