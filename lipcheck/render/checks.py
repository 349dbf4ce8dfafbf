"""A gate's verdicts, and what changed since its baseline."""

from collections import Counter
from collections.abc import Iterator, Sequence

from lipcheck.render.document import Block, Case, Paragraph, Table, Tone
from lipcheck.render.figures import DIGITS, down, growth, nearest, up
from lipcheck.render.requirements import counterexample_text, range_figures
from lipcheck.report import Check, Report, RequirementCheck, Verdict, magnitude
from lipcheck.rounding import ratio

AnyCheck = Check | RequirementCheck

_PASSES_SHOWN, _REQUIREMENTS_SHOWN, _COUNTEREXAMPLES_SHOWN = 8, 200, 10
_CHANGES_SHOWN = 15
_TONES: dict[Verdict, Tone] = {"pass": "good", "violated": "bad", "unproved": "warning"}


def check_blocks(checks: Sequence[AnyCheck]) -> list[Block]:
    failed = [check for check in checks if check.verdict != "pass"]
    blocks = [
        *_bound_table([check for check in checks if isinstance(check, Check)]),
        *_requirement_table([check for check in checks if isinstance(check, RequirementCheck)]),
        _outcome(checks),
    ]
    if tolerance := max(check.tolerance for check in checks):
        blocks.append(Paragraph(f"Each limit was widened by a relative tolerance of {nearest(tolerance)}."))
    return [*blocks, *_counterexamples(failed), *_advice(failed)]


def _bound_table(checks: Sequence[Check]) -> Iterator[Block]:
    passed = [check for check in checks if check.verdict == "pass" and (check.layer or check.module)]
    hidden = {id(check) for check in sorted(passed, key=_use, reverse=True)[_PASSES_SHOWN:]}
    if rows := [(*_judged(check), *_figures(check)) for check in checks if id(check) not in hidden]:
        yield Table("Limits", ("Check", "Verdict", "Limit", "Lower", "Upper"), rows, text_columns=2)
    if hidden:
        yield Paragraph(f"Not shown: {len(hidden)} more layers that pass with more room.", "faint")


def _requirement_table(checks: Sequence[RequirementCheck]) -> Iterator[Block]:
    hidden = {
        id(check) for check in [each for each in checks if each.verdict == "pass"][_REQUIREMENTS_SHOWN:]
    }
    if rows := [(*_judged(check), *range_figures(check)) for check in checks if id(check) not in hidden]:
        yield Table("Requirements", ("Check", "Verdict", "Limit", "Proved"), rows, text_columns=2)
    if hidden:
        yield Paragraph(f"Not shown: {len(hidden)} more that pass. JSON and JUnit reports have all.", "faint")


def _judged(check: AnyCheck) -> tuple[str, Paragraph]:
    return check.name, Paragraph(check.verdict, _TONES[check.verdict])


def _counterexamples(failed: Sequence[AnyCheck]) -> Iterator[Block]:
    shown = [check for check in failed if check.counterexample]
    yield from (Paragraph(f"{check.name}: {_evidence(check)}") for check in shown[:_COUNTEREXAMPLES_SHOWN])
    if rest := shown[_COUNTEREXAMPLES_SHOWN:]:
        yield Paragraph(f"Not shown: {len(rest)} more inputs. JSON and JUnit reports have all.", "faint")


def _evidence(check: AnyCheck) -> str:
    limit = [check.limit] if isinstance(check, Check) else check.limit or ()
    return counterexample_text(check.counterexample, limit) if check.counterexample else ""


def _use(check: Check) -> float:
    return (check.upper or 0.0) / check.limit if check.limit else 1.0


def _figures(check: Check) -> tuple[str, str, str]:
    """Limit, lower and upper, with enough digits to show on which side of the limit each bound lies."""
    bounds = [bound for bound in (check.lower, check.upper) if bound and bound != check.limit]
    digits = next(
        (
            digits
            for digits in range(DIGITS, 12)
            if all(
                abs(bound - check.limit) > bound * 10.0 ** (1 - digits) for bound in bounds if bound < 1e308
            )
        ),
        12,
    )
    return (
        nearest(check.limit, check.log10_limit, digits=digits),
        down(check.lower, digits=digits),
        up(check.upper, check.log10_upper, digits=digits),
    )


def _outcome(checks: Sequence[AnyCheck]) -> Paragraph:
    counts = Counter(check.verdict for check in checks)
    if counts["pass"] == len(checks):
        limits = "the limit is" if len(checks) == 1 else f"all {len(checks)} limits are"
        return Paragraph(f"PASSED: {limits} proved to hold.", "good")
    listed = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items(), reverse=True))
    return Paragraph(f"FAILED: {listed}.", "bad")


def _advice(failed: Sequence[AnyCheck]) -> list[Block]:
    names: dict[str, list[str]] = {}
    for check in failed:
        names.setdefault(check.advice or "", []).append(check.name)
    return [
        Paragraph(f"{first}{f' and {len(rest)} more' if rest else ''}: {advice}")
        for advice, (first, *rest) in names.items()
    ]


def check_cases(checks: Sequence[AnyCheck]) -> list[Case]:
    cases = []
    for check in checks:
        if isinstance(check, Check):
            figures = ": limit {}, lower {}, upper {}".format(*_figures(check))
        else:
            figures = ": limit {}, proved {}".format(*range_figures(check)) if check.limit else ""
        detail = " ".join(filter(None, [f"{check.verdict}{figures}.", _evidence(check), check.advice]))
        cases.append(Case(check.name, detail, None if check.verdict == "pass" else check.verdict))
    return cases


def baseline_blocks(report: Report) -> list[Block]:
    baseline, network = report.baseline, report.network
    if baseline is None:
        return []
    before = magnitude(baseline.upper, baseline.log10_upper)
    after = magnitude(network.upper, network.log10_upper)
    overall = float(ratio(after, before)) if before and after is not None else None
    rows = [
        (
            "(network)",
            up(baseline.upper, baseline.log10_upper),
            up(network.upper, network.log10_upper),
            growth(overall),
        ),
        *(
            (change.name, up(change.before), up(change.after), growth(change.ratio))
            for change in baseline.layers[:_CHANGES_SHOWN]
        ),
    ]
    blocks: list[Block] = [
        Table("Upper bounds since the baseline", ("Layer", "Before", "Now", "Growth"), rows)
    ]
    if rest := baseline.layers[_CHANGES_SHOWN:]:
        blocks.append(Paragraph(f"Not shown: {len(rest)} more layers that grew less, or shrank.", "faint"))
    for label, names in (("added", baseline.added), ("gone", baseline.gone)):
        if names:
            more = f" and {len(names) - _CHANGES_SHOWN} more" if len(names) > _CHANGES_SHOWN else ""
            blocks.append(Paragraph(f"Layers {label}: {', '.join(names[:_CHANGES_SHOWN])}{more}."))
    return blocks
