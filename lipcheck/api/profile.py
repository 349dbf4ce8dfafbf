"""The slope observed at each sample."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch

from lipcheck import budget
from lipcheck.errors import UsageError
from lipcheck.files import write_text
from lipcheck.gate.limits import Limits, non_negative
from lipcheck.gate.observed import SavedProfile, coverage_of, distribution_of, steepest_of, within_slope
from lipcheck.measurement.models import ModelLike
from lipcheck.observations import Profile
from lipcheck.options.keywords import takes
from lipcheck.options.settings import Settings
from lipcheck.profiling.objects import described
from lipcheck.profiling.run import observe
from lipcheck.profiling.subjects import set_up
from lipcheck.ranks import rank, require_alike
from lipcheck.report import require_eval_mode

_SEARCHED = (
    "The slopes were searched for, and the Jacobian's norm may be larger. In l1 and l-infinity they are "
    f"exact for up to {budget.PROFILE_EXACT_SIDE:,} inputs or outputs."
)


class ProfileOptions(TypedDict, total=False):
    input_shape: Any
    example_inputs: tuple[Any, ...] | None
    arch: str | None
    trust: bool
    fix: Mapping[str, Any] | None
    weights: str | None
    table: str | Sequence[str] | None
    side: str | None
    padding: str | None
    units: str | None
    module: str | None
    until: str | None
    minus_identity: float | None
    input_scale: Any
    output_scale: Any
    input_names: str | Sequence[str] | None
    norm: float | str
    device: str | torch.device | None
    seed: int


@takes(ProfileOptions)
@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def profile(
    module_or_path: ModelLike,
    *,
    data: Any,
    max_slope: float | None = None,
    baseline: str | Path | Profile | Mapping[str, Any] | None = None,
    max_growth: float | None = None,
    update_baseline: bool = False,
    **options: Unpack[ProfileOptions],
) -> Profile:
    """Measure the norm of the model's Jacobian at each sample. That proves nothing about any other input.

    It takes any model that autograd can run, in eval mode, and leaves a module unchanged.

    Args:
        data: An array, a mapping from the inputs' names to arrays, an .npz, a CSV or TSV file, or a folder of
            images. Without `input_shape`, it tells the shape.
        max_slope: The limit on each sample's slope.
        baseline: An earlier profile of the same data, its `to_dict()`, or the path of its JSON.
        max_growth: Each sample's limit is `1 + max_growth` times its slope in the baseline. Default 0.05.
        update_baseline: Write this profile to the path `baseline`, if `max_slope` holds.
        module: Measure this submodule alone, at what the model gives it for each sample.
        preprocess: For images: `timm:NAME`, `torchvision:NAME`, steps such as `resize=32 mean=0.5 std=0.5`,
            or a function from a PIL image to a tensor. Default: what `arch` declares.

    The other options are those of `estimate`.

    Raises:
        LipcheckError: The model does not run on the data, or the baseline is not comparable.
    """
    has_baseline = baseline is not None or update_baseline
    growth = Limits.of(max_growth=max_growth, has_baseline=has_baseline, required=False).max_growth
    limit = None if max_slope is None else non_negative(max_slope, "max_slope")
    settings, destination = Settings.of(**options), _replaceable(baseline) if update_baseline else None
    earlier = None if baseline is None or destination else SavedProfile.of(baseline)
    with set_up(module_or_path, data, settings) as setup:
        model, samples = setup.model, setup.data
        if has_baseline or limit is not None:
            require_eval_mode((*model.assumptions, *setup.subject.assumptions))
        digest, shapes = samples.digest(), {each.name: each.shape for each in setup.first.interface.inputs}
        recorded = {
            name: value
            for name, value in settings.to_options(model.request).items()
            if name in ProfileOptions.__annotations__
        }
        if held := described(model.request.example_inputs):
            recorded["example_inputs"] = held
        if earlier:
            earlier.require_comparable(len(samples), digest, shapes, recorded)
        require_alike({"samples": digest, "model that they have built": (shapes, list(setup.first.layers))})
        seen = observe(setup, settings)
    assumptions = tuple(dict.fromkeys((*model.assumptions, *setup.subject.assumptions, *samples.assumptions)))
    is_shaped = [len(seen.direction)] == list(map(math.prod, shapes.values()))
    result = Profile(
        slopes=seen.slopes,
        distribution=distribution_of(seen.slopes),
        coverage=coverage_of(seen.slopes),
        steepest=steepest_of(seen.slopes, samples.name_of),
        layers=seen.layers,
        model=model.source,
        data_sha256=digest,
        input_shapes=shapes,
        options=recorded,
        accurate=seen.is_accurate,
        assumptions=assumptions + (_SEARCHED,) * (not seen.is_accurate),
        notices=tuple(setup.subject.notices),
        checks=() if limit is None else (within_slope(seen.slopes, limit, samples.name_of),),
        direction=seen.direction.reshape(*shapes.values()) if is_shaped else seen.direction,
    )
    if growth is None:
        return result
    if earlier:
        return earlier.compared(result, growth, samples.name_of)
    assert destination is not None
    return _updated(destination, result, SavedProfile.of(result).compared(result, growth, samples.name_of))


def _replaceable(baseline: object) -> Path:
    if not isinstance(baseline, str | Path):
        raise UsageError("--update-baseline needs the file to write. Add --baseline PROFILE.json.")
    path = Path(baseline).expanduser()
    if path.exists() and path.stat().st_size:
        SavedProfile.of(path)  # A file that is no profile is not ours to overwrite.
    return path


def _updated(destination: Path, measured: Profile, judged: Profile) -> Profile:
    notice = f"Left the baseline {destination} as it was, because a limit does not hold."
    if judged.passed:
        if rank() == 0:
            write_text(destination, json.dumps(measured.to_dict(), indent=2) + "\n")
        notice = f"Wrote the baseline {destination}."
    return replace(judged, notices=(*judged.notices, notice))
