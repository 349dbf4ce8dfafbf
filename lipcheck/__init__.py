"""Proved Lipschitz bounds for PyTorch and ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lipcheck import interrupts as _interrupts
from lipcheck.errors import (
    ConvergenceError,
    Interrupted,
    LipcheckError,
    ModelError,
    RewriteError,
    SettingError,
    TrustError,
    UsageError,
)

if TYPE_CHECKING:
    from lipcheck import nn
    from lipcheck.api.certify import certify
    from lipcheck.api.check import check
    from lipcheck.api.differentiable import differentiable_bound
    from lipcheck.api.estimate import estimate
    from lipcheck.api.finetune import finetune
    from lipcheck.api.implicit import implicit
    from lipcheck.api.load import load
    from lipcheck.api.normalize import normalize
    from lipcheck.api.profile import profile
    from lipcheck.api.verify import verify
    from lipcheck.formats.model import Model
    from lipcheck.observations import Profile
    from lipcheck.report import (
        Certification,
        Change,
        Check,
        Comparison,
        Counterexample,
        Gains,
        Layer,
        Network,
        OutputRanges,
        Readings,
        Report,
        RequirementCheck,
        Source,
    )
    from lipcheck.results.conversion import Candidate, Conversion, NewLayer
    from lipcheck.results.finetuning import Finetuning
    from lipcheck.results.normalization import Normalization
    from lipcheck.rewrite.rescale.drift import Drift
    from lipcheck.search.norms.power import PowerIteration, power_iteration

__all__ = [
    "Candidate", "Certification", "Change", "Check", "Comparison", "ConvergenceError", "Conversion",
    "Counterexample", "Drift", "Finetuning", "Gains", "Interrupted", "Layer", "LipcheckError", "Model",
    "ModelError", "Network", "NewLayer", "Normalization", "OutputRanges", "PowerIteration", "Profile",
    "Readings", "Report", "RequirementCheck", "RewriteError", "SettingError", "Source", "TrustError",
    "UsageError", "certify", "check", "differentiable_bound", "estimate", "finetune", "implicit", "load",
    "nn", "normalize", "power_iteration", "profile", "verify",
]  # fmt: skip

_HOMES = {
    "results.conversion": ("Candidate", "Conversion", "NewLayer"),
    "api.differentiable": ("differentiable_bound",),
    "results.finetuning": ("Finetuning",),
    "results.normalization": ("Normalization",),
    "formats.model": ("Model",),
    "observations": ("Profile",),
    "rewrite.rescale.drift": ("Drift",),
    "search.norms.power": ("PowerIteration", "power_iteration"),
}
"""Any other class is in `report`, and any other function has a module of its own in `api`."""


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `lipcheck --help` should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'lipcheck' has no attribute {name!r}")
    with _interrupts.deferred():
        if name == "nn":
            return import_module("lipcheck.nn")
        usual = "report" if name[0].isupper() else f"api.{name}"
        home = next((home for home, names in _HOMES.items() if name in names), usual)
        return getattr(import_module(f"lipcheck.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
