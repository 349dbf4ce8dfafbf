"""The command that rewrites a model so that it meets a limit."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lipcheck.cli.new_names import NewNames
from lipcheck.cli.spelling import CommandLine, in_force
from lipcheck.config import ModelJob
from lipcheck.errors import LipcheckError, RewriteError, SettingError
from lipcheck.gate.limits import EVERY_LAYER
from lipcheck.storage.footprint import default_output

_TRAINING = ("data", "holdout", "preprocess", "steps", "keep", "radius")
_OF_THE_NETWORK = (
    "module", "until", "input_range", "around", "within", "input_scale", "output_scale", "minus_identity",
    "data", "preprocess", "input_names", "output_names",
)  # fmt: skip

Json = Mapping[str, Any]


def rewritten(job: ModelJob, failed: Sequence[Json], names: NewNames) -> list[CommandLine]:
    """Layers come first, then submodules, then the network. Raises if any of them has no remedy."""
    from lipcheck.remedies.prospects import prospects_of  # Imports torch.

    if not all(check["limit"] for check in failed):
        raise RewriteError("Only a constant meets a limit of 0.")
    layers, modules = ([each for each in failed if each[part] is not None] for part in ("layer", "module"))
    asked = {**_training(job), **job.options, "certificate": None}
    remedies: list[tuple[str, dict[str, Any]]] = []
    with prospects_of(job.model, asked) as model:
        model.for_modules([check["module"] for check in modules])
        if layers:
            model.for_layers({check["layer"]: check["limit"] / float(check["upper"]) for check in layers})
            globs = _globs_with(layers[0]["limit"], job.options["max_layer"])
            remedies.append(("normalize", {"target": layers[0]["limit"], "per_layer": True, "layer": globs}))
        elif modules:
            part = dict.fromkeys(_OF_THE_NETWORK) | {"module": modules[0]["module"]}
            part["target"] = modules[0]["limit"]
            with prospects_of(job.model, asked | part) as alone:
                command, needed = alone.for_network(part, None, besides="finetune")
            remedies.append((command, part | needed))
        for check in (each for each in failed if each["name"] == "max-bound"):
            # A part that comes down may take the network with it, which only a trial can rule out.
            if not remedies or model.can_prove:
                goal = {"target": check["limit"]}
                command, needed = model.for_network(asked | goal, float(check["lower"] or 0))
                remedies.append((command, goal | needed))
    command, needed = remedies[0]
    new = names.like(default_output(command, job.model), job)
    gate = {**job.options, "tight": job.options.get("tight") or not layers}
    if certificate := gate.get("certificate"):
        gate["certificate"] = names.beside(certificate, new, job)
    return [
        CommandLine(command, job.model, {**asked, **needed, "output": new}),
        CommandLine("check", new, gate),
    ]


def in_place_of(command: str, job: ModelJob, error: LipcheckError, names: NewNames) -> CommandLine | None:
    """Another remedy, where `normalize` or `finetune` has refused a target for the network."""
    is_refusal = isinstance(error, RewriteError) or (
        isinstance(error, SettingError) and error.key == ("minus_identity",)
    )
    if command not in ("normalize", "finetune") or not is_refusal or job.options.get("per_layer"):
        return None
    from lipcheck.remedies.prospects import prospects_of

    with suppress(LipcheckError, OSError):
        asked = {**_training(job), **job.options, "in_place": None}
        if job.options.get("in_place"):  # The old model stays, and so does its proof.
            asked["certificate"] = None
        may_write_a_copy = command == "normalize" and job.options.get("in_place")
        with prospects_of(job.model, asked) as model:
            other, needed = model.for_network(asked, None, besides=None if may_write_a_copy else command)
        new = asked.get("output") or names.like(default_output(other, job.model), job)
        return CommandLine(other, job.model, {**asked, **needed, "exact": None, "output": new})
    return None


def _training(job: ModelJob) -> dict[str, Any]:
    return {name: value for name, value in in_force("finetune", job).items() if name in _TRAINING}


def _globs_with(limit: float, max_layer: Mapping[str, float]) -> list[str] | None:
    globs = [glob for glob, each in max_layer.items() if each == limit]
    return None if EVERY_LAYER in globs else globs
