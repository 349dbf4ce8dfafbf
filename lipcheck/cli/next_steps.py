"""The commands that lead from a failed gate, or from a rewritten model, to a gate that passes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lipcheck.api.footprint import default_output
from lipcheck.cli.spelling import in_force, spell
from lipcheck.config import Job
from lipcheck.gate.advice import tolerance_for
from lipcheck.gate.limits import EVERY_LAYER
from lipcheck.render import Commands, Document, Paragraph

_LIMITS = ("max_bound", "max_layer", "max_module", "baseline")
_TRAINING = ("data", "holdout", "steps", "keep", "radius")
_OF_THE_NETWORK = (
    "module", "until", "input_range", "around", "within", "input_scale", "output_scale", "minus_identity",
    "data",
)  # fmt: skip
_LEAST_SHARE_TO_TRAIN = 0.05
"""Of the observed slope. Further down, training leaves little more than a constant, and is refused."""

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Step:
    command: str
    model: Path
    options: Mapping[str, Any]


def with_next_steps(command: str, job: Job, document: Document) -> Document:
    plan = {"check": _after_check, "verify": _after_verify}.get(command, _after_rewrite)
    has_next = document.failed if command in ("check", "verify") else command in ("normalize", "finetune")
    if not (steps := plan(job, document.data) if has_next else []):
        return document
    lines = [spell(step.command, step.model, step.options) for step in steps]
    sentence = f" Next, run {', and then '.join(f'`{line}`' for line in lines)}."
    data = {**document.data, "next": lines}
    if "checks" in data:
        data["checks"] = [
            check if check["verdict"] == "pass" else {**check, "advice": check["advice"] + sentence}
            for check in data["checks"]
        ]
    return replace(
        document,
        data=data,
        summary=[
            *document.summary,
            Paragraph("Next, run:"),
            Commands(lines),
            *_remarks(job, steps[-1]),
        ],
        cases=[
            replace(case, detail=case.detail + sentence) if case.failure else case for case in document.cases
        ],
    )


def _remarks(job: Job, last: Step) -> Iterator[Paragraph]:
    if last.options.get("padding") != job.options.get("padding"):
        yield Paragraph(
            "That takes the kernels to be zero-padded, as in torch. If yours are not, name their mode."
        )
    if job.config is None or last.command != "check":
        return
    before = in_force("check", Job(job.model, {"trust": job.options.get("trust")}, config=job.config))
    changes = [f"model: {last.model}"] * (last.model != job.model)
    changes += [
        f"{name}: {str(value).lower()}"
        for name in ("tight", "gap", "tolerance", "padding")
        if (value := last.options.get(name)) and value != before.get(name)
    ]
    if changes and any(name in before for name in _LIMITS):
        yield Paragraph(
            f"For the config's own gate to pass too, set {' and '.join(changes)} in {job.config}."
        )


def _after_check(job: Job, report: Json) -> list[Step]:
    """One remedy at a time, the mildest first. The last command prints the next, if one is needed."""
    options = job.options
    failed = [check for check in report["checks"] if check["verdict"] != "pass"]

    def again(**added: Any) -> list[Step]:
        return [Step("check", job.model, {**options, **added})]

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
        return _rewritten(job, limited)
    from lipcheck.gate.baseline import Baseline  # Imports pydantic.

    effort = Baseline.of(options["baseline"]).options
    lacking = {name: getattr(effort, name) for name in ("tight", "gap") if not options.get(name)}
    return again(**lacking) if any(lacking.values()) else again(update_baseline=True)


def _may_hold(check: Json) -> bool:
    """With a closer proof. A baseline is compared with a run like its own."""
    return check["verdict"] == "unproved" and check["layer"] is None and check["name"] != "max-growth"


def _rewritten(job: Job, failed: Sequence[Json]) -> list[Step]:
    check = max(failed, key=lambda each: (each["layer"] is not None, each["module"] is not None))
    asked = {**job.options, "certificate": None, "target": check["limit"]}
    command, tight = "normalize", job.options.get("tight")
    if check["layer"] is not None:
        asked |= {"per_layer": True, "layer": _globs_with(check["limit"], job.options["max_layer"])}
    elif check["module"] is not None:
        asked |= dict.fromkeys(_OF_THE_NETWORK) | {"module": check["module"]}
        tight = True
    else:
        asked, tight = (
            {name: value for name, value in in_force("finetune", job).items() if name in _TRAINING} | asked,
            True,
        )
        if _can_train(asked) and check["limit"] >= _LEAST_SHARE_TO_TRAIN * float(check["lower"] or 0):
            command = "finetune"
    if not check["limit"] or (command == "normalize" and not check["layer"] and asked.get("minus_identity")):
        return []
    new = default_output(command, job.model)
    return [
        Step(command, job.model, asked | {"output": new}),
        Step("check", new, {**job.options, "tight": tight}),
    ]


def _can_train(options: Mapping[str, Any]) -> bool:
    from lipcheck.api.ranges import read_range

    if options.get("data") or options.get("around"):
        return True
    return options.get("input_range") is not None and read_range(options["input_range"]).is_finite


def _globs_with(limit: float, max_layer: Mapping[str, float]) -> list[str] | None:
    globs = [glob for glob, each in max_layer.items() if each == limit]
    return None if EVERY_LAYER in globs else globs


def _after_verify(job: Job, report: Json) -> list[Step]:
    from lipcheck.proof.certificate import Certificate

    path = Path(job.options["certificate"])
    made_for = Certificate.load(path).made_for
    effort = {"tight": bool(made_for.get("tight")) or report["checks"][0]["verdict"] == "pass"}
    gap = made_for.get("gap")
    options = {**effort, "gap": gap if isinstance(gap, float) else None, **job.options}
    if any(notice.startswith("The certificate was made for") for notice in report["notices"]):
        options["certificate"] = path.with_name(f"{path.stem}.new{path.suffix}")  # The old one is still good.
    search = "check" if any(options.get(name) is not None for name in _LIMITS) else "estimate"
    replay = {**options, "tight": None, "gap": None, "timeout": None}
    return [Step(search, job.model, options), Step("verify", job.model, replay)]


def _after_rewrite(job: Job, result: Json) -> list[Step]:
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
    return [Step("check", Path(result["output"] or job.model), options)]
