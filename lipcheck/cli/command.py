"""What every command does around its own work: merge flags and config, show progress, write the report."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import wraps
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import lipcheck
from lipcheck import deadline, interrupts, opened
from lipcheck.cli.new_names import NewNames
from lipcheck.cli.next_steps import with_next_steps
from lipcheck.cli.options import CONFIG, DEBUG, FORMAT, MODEL, REPORT_FILE, REQUIRED_MODEL, by_name
from lipcheck.cli.output import format_for, write_report
from lipcheck.cli.ranks import joined_ranks, require_same_work
from lipcheck.cli.remedies import in_place_of
from lipcheck.cli.spelling import OPTIONS_OF
from lipcheck.cli.terminal import progress_bars, say
from lipcheck.config import ModelJob, entries_of, plain_job, plan_jobs
from lipcheck.config.values import is_a_path
from lipcheck.errors import Interrupted, LipcheckError, SettingError, UsageError
from lipcheck.gate.limits import EVERY_LAYER
from lipcheck.ranks import alone, rank, rank_count
from lipcheck.render import ReportPage, printable
from lipcheck.render.report import report_document
from lipcheck.storage.footprint import Footprint, require_no_clash

Work = Callable[[ModelJob], ReportPage]

_OUT_OF_MEMORY = re.compile("can't allocate memory|not enough memory|CUDA out of memory")
"""Torch reports it as a RuntimeError."""


class Stopped(Exception):
    """Carries a command's error past Typer, as its cause. Without a cause, a gate did not pass."""


def command(
    *, reads_config: bool = True, shares_work: bool = False, reads_certificate: bool = False, **options: Any
) -> Callable[[Work], Callable[..., None]]:
    """Make a Typer command of a function that handles one model.

    `job.options` holds those of `options` that a flag or the config sets. MODEL, --config, --format and
    --debug are added, and so is -o for the report, unless the command has an `output` of its own.
    Under torchrun, a command that does not share its work runs on the first rank alone.
    """
    declared = {"model": MODEL, **options, "config": CONFIG, "format": FORMAT}
    if not reads_config:
        declared["model"] = REQUIRED_MODEL
        del declared["config"]
    if "output" not in options:
        declared["report_file"] = REPORT_FILE

    written = ("witness",) if reads_certificate else ("witness", "certificate")

    def decorate(work: Work) -> Callable[..., None]:
        OPTIONS_OF[work.__name__] = tuple(options)

        @wraps(work, assigned=("__name__", "__doc__"))
        def invoke(debug: bool, **flags: Any) -> None:
            try:
                with opened.one_run(), ExitStack() as joined:
                    joined.enter_context(joined_ranks(_purpose(work, flags)))
                    has_work = shares_work or rank() == 0
                    if not shares_work:
                        joined.close()
                    passed = not has_work or _execute(work, flags, written)
            except BaseException as error:  # Even SystemExit: a model's own code must not pick our exit code.
                raise Stopped from error
            if not passed:
                raise Stopped

        parameters = [_keyword(name, annotation, None) for name, annotation in declared.items()]
        parameters.append(_keyword("debug", DEBUG, False))
        invoke.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return invoke

    return decorate


def require_options(job: ModelJob, command: str, *names: str) -> None:
    if missing := [f"--{name}" for name in names if name not in job.options]:
        raise UsageError(f"`lipcheck {command}` needs {' and '.join(missing)}, as a flag or in the config.")


def _purpose(work: Work, flags: dict[str, Any]) -> str:
    """The same on every rank of a launch, where each may have a device of its own."""
    return repr((work.__name__, sorted(item for item in flags.items() if item[0] != "device")))


def _keyword(name: str, annotation: Any, default: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _execute(work: Work, flags: dict[str, Any], written: Sequence[str]) -> bool:
    """`written` names the options that are files to write. A config never sets those."""
    flags = {name: _expanded(value) for name, value in flags.items()}
    asked_format, destination = flags.pop("format"), flags.pop("report_file", None)
    model = flags.pop("model")
    flags = _with_mappings(flags)
    flags = {name: value for name, value in flags.items() if value is not None or name not in written}
    jobs = plan_jobs(model, flags.pop("config"), flags) if "config" in flags else [plain_job(model, flags)]
    runs = _footprints(work.__name__, jobs, destination, written)
    if rank_count() > 1:
        require_same_work(runs)
    if rank() == 0:
        require_no_clash(runs, _entries(jobs[0].config))
    format = asked_format or format_for(destination) or jobs[0].format
    documents: list[ReportPage] = []
    try:
        _handle_all(work, jobs, flags.get("timeout"), documents.append)
    except Interrupted as early:
        if destination and destination.is_file() and destination.stat().st_size:
            _notify([f"{destination} is kept, as a finished run wrote it. This report goes to stdout."])
            destination = None
        _report([*documents, report_document(early.report)], format, destination)
        raise
    _report(documents, format, destination)
    return not any(document.failed for document in documents)


def _expanded(value: Any) -> Any:
    """A shell leaves a ~ that is quoted, or follows an equals sign."""
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # noqa: PTH111 - never raises


def _with_mappings(flags: dict[str, Any]) -> dict[str, Any]:
    """Each repeated flag as the mapping that a config gives."""
    if given := flags.get("fix"):
        flags["fix"] = by_name(given, "--fix", "NAME=VALUE")
    if given := flags.get("max_layer"):
        flags["max_layer"] = _by_glob(given, "--max-layer", "a number or GLOB=NUMBER", EVERY_LAYER)
    if given := flags.get("max_module"):
        flags["max_module"] = _by_glob(given, "--max-module", "GLOB=NUMBER", None)
    if given := flags.get("slope_range"):
        flags["slope_range"] = by_name(given, "--slope-range", "OUT/IN=LO,HI")
    if given := flags.get("output_range"):
        flags["output_range"] = by_name(given, "--output-range", "OUT=LO,HI")
    if given := flags.get("input_range"):
        is_named = any("=" in each and not is_a_path(each) for each in given)
        flags["input_range"] = by_name(given, "--input-range", "IN=LO,HI") if is_named else given[-1]
    return flags


def _by_glob(flags: Sequence[str], flag: str, form: str, default: str | None) -> dict[str, float]:
    limits = {}
    for glob, number in by_name(flags, flag, form, default).items():
        try:
            limits[glob] = float(number)
        except ValueError as error:
            raise UsageError(f"{flag} takes {form}, and `{number}` is no number.") from error
    return limits


def _report(documents: Sequence[ReportPage], format: str, destination: Path | None) -> None:
    if rank() == 0:
        write_report(documents, format, destination)
        for document in documents:  # After the report, or a long table would scroll them away.
            _notify(document.notices)
            if destination or format != "text":
                _recap_failures(document)


def _footprints(
    command: str, jobs: Sequence[ModelJob], destination: Path | None, written: Sequence[str]
) -> list[Footprint]:
    for name in ("output", *written):
        if len(jobs) > 1 and name in jobs[0].options:
            raise UsageError(
                f"--{name} names one file, and the config has {len(jobs)} models. Name one MODEL."
            )
    reports = [destination, *[None] * len(jobs)]  # All the models share one.
    return [
        Footprint.of(command, job.model, {**job.options, "config": job.config, "report_file": report})
        for job, report in zip(jobs, reports, strict=False)
    ]


def _entries(config: Path | None) -> list[Footprint]:
    """Every model of the config with all its files, whichever of them this run is about."""
    entries = entries_of(config) if config else []
    return [Footprint.of("verify", entry.get("model"), {**entry, "model": None}) for entry in entries]


def _handle_all(
    work: Work, jobs: Sequence[ModelJob], timeout: float | None, done: Callable[[ReportPage], None]
) -> None:
    """The jobs share a `timeout` from the command line, and each leaves what it does not use to the rest."""
    if any(job.options.get("timeout") for job in jobs):
        lipcheck.estimate  # noqa: B018 - imports torch, which is not to cost the first job its share
    names = NewNames()
    with deadline.within(timeout):
        for place, job in enumerate(jobs):
            _notify(job.notices)
            with (
                deadline.share(1 / (len(jobs) - place)),
                deadline.within(job.options.get("timeout")),
                _located(job, named=len(jobs) > 1),
                redirect_stdout(sys.stderr),  # A model's own code may print, and stdout is for the report.
                progress_bars(rank() == 0),
            ):
                done(_handle(work, job, names))
            interrupts.raise_if_pending()


def _handle(work: Work, job: ModelJob, names: NewNames) -> ReportPage:
    try:
        document = work(job)
    except LipcheckError as error:
        if step := in_place_of(work.__name__, job, error, names):
            error.args = (f"{error} To meet the target, run `{step}`.",)
        raise
    if rank() > 0:
        return document
    with alone():
        return with_next_steps(work.__name__, job, document, names)


def _recap_failures(document: ReportPage) -> None:
    """The log of a failed job should say why, even when the report went elsewhere."""
    failed = [case for case in document.cases if case.failure]
    if failed:
        more = f" ({len(failed) - 1} more in the report.)" * (len(failed) > 1)
        say(printable(f"{document.title}: {failed[0].name} {failed[0].detail}{more}"))


def _notify(notices: Sequence[str]) -> None:
    if rank() == 0:
        for notice in notices:
            say(f"note: {notice}")


@contextmanager
def _located(job: ModelJob, named: bool) -> Iterator[None]:
    """Start an error's message with the config line, or the one of several models, that it is about."""
    try:
        yield
    except (LipcheckError, RuntimeError) as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise MemoryError from error
        if isinstance(error, RuntimeError):
            raise
        place = job.place_of(error.key) if isinstance(error, SettingError) else None
        if place or named:
            raise LipcheckError(f"{place or job.model}: {error}") from error
        raise
