"""The commands that lead from a failed gate, or from a rewritten model, to a gate that passes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lipcheck.cli.new_names import NewNames, is_another_model_s
from lipcheck.cli.remedies import Json, rewritten
from lipcheck.cli.spelling import CommandLine, in_force
from lipcheck.config import REQUIREMENTS, ModelJob
from lipcheck.errors import LipcheckError
from lipcheck.gate.advice import tolerance_for
from lipcheck.gate.limits import EVERY_LAYER
from lipcheck.render import Commands, Paragraph, ReportPage
from lipcheck.render.document import Block

_LIMITS = ("max_bound", "max_layer", "max_module", "baseline", *REQUIREMENTS)
_LEAST_TIMEOUT = 60.0


def with_next_steps(command: str, job: ModelJob, document: ReportPage, names: NewNames) -> ReportPage:
    try:
        if command in ("check", "verify") and document.failed:
            steps = (_after_check if command == "check" else _after_verify)(job, document.data, names)
        else:
            steps = _after_rewrite(job, document.data) if command in ("normalize", "finetune") else []
    except (LipcheckError, OSError) as obstacle:  # The verdict stands, whatever becomes of the advice.
        sentence = f"No command is known that leads to a pass. {obstacle}"
        return _advised(document, sentence, [Paragraph(sentence)])
    if not steps:
        return document
    lines = [str(step) for step in steps]
    return _advised(
        replace(document, data={**document.data, "next": lines}),
        f"Next, run {', and then '.join(f'`{line}`' for line in lines)}.",
        [Paragraph("Next, run:"), Commands(lines), *_remarks(job, steps[-1])],
    )


def _advised(document: ReportPage, sentence: str, blocks: Sequence[Block]) -> ReportPage:
    data = dict(document.data)
    if "checks" in data:
        data["checks"] = [
            check if check["verdict"] == "pass" else {**check, "advice": f"{check['advice']} {sentence}"}
            for check in data["checks"]
        ]
    cases = [replace(c, detail=f"{c.detail} {sentence}") if c.failure else c for c in document.cases]
    return replace(document, data=data, summary=[*document.summary, *blocks], cases=cases)


def _remarks(job: ModelJob, last: CommandLine) -> Iterator[Paragraph]:
    if last.options.get("padding") != job.options.get("padding"):
        yield Paragraph(
            "That takes the kernels to be zero-padded, as in torch. If yours are not, name their mode."
        )
    if job.config is None:
        return
    before = in_force("check", ModelJob(job.model, {"trust": job.options.get("trust")}, config=job.config))
    paths = {"model": last.model} if last.model != job.model else {}
    if job.place_of(("certificate",)) and last.options["certificate"] != job.options["certificate"]:
        paths["certificate"] = last.options["certificate"]
    changes = [f"{name}: {os.path.relpath(path, job.config.parent)}" for name, path in paths.items()]
    changes += [
        f"{name}: {str(value).lower()}"
        for name in ("tight", "gap", "timeout", "tolerance", "padding")
        if (value := last.options.get(name)) and value != before.get(name)
    ]
    if changes and any(name in before for name in _LIMITS):
        yield Paragraph(
            f"For the config's own gate to pass too, set {' and '.join(changes)} in {job.config}."
        )


def _after_check(job: ModelJob, report: Json, names: NewNames) -> list[CommandLine]:
    """One remedy at a time, the mildest first. The last command prints the next, if one is needed."""
    options = job.options
    failed = [check for check in report["checks"] if check["verdict"] != "pass"]

    def again(**added: Any) -> list[CommandLine]:
        return [CommandLine("check", job.model, {**options, **added})]

    if requirements := [check for check in failed if "upper" not in check]:
        if any(check["verdict"] == "violated" or check["obstacle"] for check in requirements):
            return []  # No command retrains for a requirement.
        return again(timeout=max(_LEAST_TIMEOUT, 4 * options.get("timeout", 0)))
    if any(check["upper"] in (None, "inf") and check["log10_upper"] in (None, "inf") for check in failed):
        return []  # Only the user can name the range, the code or the part that is missing.
    open_in = {layer["name"]: layer["readings"]["option"] for layer in report["layers"] if layer["readings"]}
    if any(open_in.get(check["layer"]) == "padding" for check in failed):
        return again(padding="zeros")
    if not options.get("tight") and any(_may_hold(check) for check in failed):
        return again(tight=True)
    if all(tolerances := [tolerance_for(float(check["upper"]), float(check["limit"])) for check in failed]):
        return again(tolerance=max(filter(None, tolerances)))
    if limited := [check for check in failed if check["name"] != "max-growth"]:
        return rewritten(job, limited, names)
    from lipcheck.gate.baseline import Baseline  # Imports pydantic.

    baseline = Baseline.of(options["baseline"])
    lacking = {name: getattr(baseline.options, name) for name in ("tight", "gap") if not options.get(name)}
    if any(lacking.values()):
        return again(**lacking)
    if is_another_model_s(job, "baseline", baseline.model.path):
        return again(baseline=names.beside(options["baseline"], job.model, job), update_baseline=True)
    return again(update_baseline=True)


def _may_hold(check: Json) -> bool:
    """With a closer proof. A baseline is compared with a run like its own."""
    is_open = check["verdict"] == "unproved" and not float(check["lower"] or 0) > float(check["limit"])
    return is_open and check["layer"] is None and check["name"] != "max-growth"


def _after_verify(job: ModelJob, report: Json, names: NewNames) -> list[CommandLine]:
    from lipcheck.proof.certificate import Certificate

    path = Path(job.options["certificate"])
    made_for = Certificate.load(path).made_for
    holds = report["checks"][0]["verdict"] == "pass"
    lacks_a_bound = any(check["verdict"] != "pass" and "upper" in check for check in report["checks"])
    effort = {"tight": bool(made_for.get("tight")) or (holds and lacks_a_bound)}
    gap = made_for.get("gap")
    options = {**effort, "gap": gap if isinstance(gap, float) else None, **job.options}
    is_for_other_options = any(each.startswith("The certificate was made for") for each in report["notices"])
    if holds or is_for_other_options or is_another_model_s(job, "certificate"):  # The old one is still good.
        options["certificate"] = names.like(path.with_name(f"{path.stem}.new{path.suffix}"), job)
    search = "check" if any(options.get(name) is not None for name in _LIMITS) else "estimate"
    replay = {**options, "tight": None, "gap": None, "timeout": None}
    return [CommandLine(search, job.model, options), CommandLine("verify", job.model, replay)]


def _after_rewrite(job: ModelJob, result: Json) -> list[CommandLine]:
    if job.options.get("dry_run"):
        return []
    options = in_force("check", job) | {"certificate": None}
    target = job.options["target"]
    if job.options.get("per_layer"):
        options.setdefault("max_layer", dict.fromkeys(job.options.get("layer") or [EVERY_LAYER], target))
    elif result["after"]["network"]["status"] != "certified":
        return []
    else:
        options = {"max_bound": target, **options, "tight": True}
    return [CommandLine("check", Path(result["output"] or job.model), options)]
