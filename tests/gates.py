"""`estimate` and `check` without the search for `lower`, which is most of their time on a small model."""

from lipcheck.gate import Limits, judge
from lipcheck.measurement.measure import measure
from lipcheck.measurement.models import open_model
from lipcheck.options.settings import Settings
from lipcheck.report import require_eval_mode


def proved(model, **options):
    settings = Settings.of(**options)
    return measure(open_model(model, settings), settings, observe=False).report


def gate(model, *, max_bound=None, max_layer=None, **options):
    report = proved(model, **options)
    require_eval_mode(report.assumptions)
    return judge(report, Limits.of(max_bound=max_bound, max_layer=max_layer))
