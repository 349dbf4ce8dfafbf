"""`lipcheck profile`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import lipcheck
from lipcheck.cli.command import command, require_options
from lipcheck.cli.options import ANALYSIS, LOADING, PREPROCESS, PROBLEM, Section, option, samples, switch
from lipcheck.config import ModelJob
from lipcheck.errors import SettingError
from lipcheck.gate.limits import DEFAULT_GROWTH
from lipcheck.render import ReportPage


@command(
    shares_work=True,
    data=samples("Measure the slope at these samples"),
    preprocess=PREPROCESS,
    max_slope=option(float, "X", "The limit on the slope at each sample."),
    baseline=option(
        Path, "PROFILE.json", "An earlier JSON profile of the same data, to limit growth against."
    ),
    max_growth=option(
        float, "X", f"Allow each sample 1 + X times its earlier slope. Default: {DEFAULT_GROWTH}."
    ),
    update_baseline=switch("--update-baseline", "Write the baseline anew, if --max-slope holds."),
    **LOADING,
    module=option(
        str, "NAME", "Measure this submodule alone, at what the model gives it.", under=Section.function
    ),
    until=option(str, "NAME", "Measure the map up to this tensor or layer.", under=Section.function),
    **{name: ANALYSIS[name] for name in ("norm", "input_names", "device", "seed")},
    **{name: PROBLEM[name] for name in ("minus_identity", "input_scale", "output_scale")},
)
def profile(job: ModelJob) -> ReportPage:
    """Observe the slope at each of your samples. Any model will do, and nothing is proved."""
    from lipcheck.render.profile import profile_document  # Imports numpy.

    require_options(job, "profile", "data")
    options, notices = dict(job.options), []
    if job.place_of(("baseline",)) and _is_for_check(options["baseline"]):
        notices.append(
            f"The baseline in {job.config} is one for `check`. To compare profiles, give --baseline."
        )
        del options["baseline"]
        if job.place_of(("max_growth",)):
            del options["max_growth"]
    result = lipcheck.profile(job.model, **options)
    return profile_document(replace(result, notices=(*notices, *result.notices)))


def _is_for_check(path: Path) -> bool:
    from lipcheck.gate.baseline import Baseline  # Imports pydantic.

    with suppress(SettingError):
        return bool(Baseline.of(path))
    return False
