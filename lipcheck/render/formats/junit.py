"""JUnit XML: a suite for each model, a case for each limit."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from lipcheck.render.document import Case, Paragraph, ReportPage, printable


def write(documents: Sequence[ReportPage]) -> str:
    suites = [(document, document.cases or [_only_case(document)]) for document in documents]
    root = Element("testsuites", _counts([case for _, cases in suites for case in cases]), name="lipcheck")
    for (document, cases), title in zip(suites, _distinct(each.title for each in documents), strict=True):
        suite = SubElement(root, "testsuite", _counts(cases), name=title)
        properties = SubElement(suite, "properties")
        for name, value in document.facts:
            SubElement(properties, "property", name=name, value=printable(value))
        for case, name in zip(cases, _distinct(case.name for case in cases), strict=True):
            _fill(SubElement(suite, "testcase", classname=title, name=name), case)
        if document.notices:
            SubElement(suite, "system-err").text = "\n".join(map(printable, document.notices))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """CI systems merge cases of the same name, so a pass could hide a failure."""
    taken: set[str] = set()
    for name in map(printable, names):
        numbered = chain([name], (f"{name} ({number})" for number in count(2)))
        taken.add(free := next(each for each in numbered if each not in taken))
        yield free


def _only_case(document: ReportPage) -> Case:
    sentences = [block.text for block in document.summary if isinstance(block, Paragraph)]
    return Case(document.title, " ".join(sentences))


def _counts(cases: Sequence[Case]) -> dict[str, str]:
    return {
        "tests": str(len(cases)),
        "failures": str(sum(bool(case.failure) for case in cases)),
        "errors": "0",
        "skipped": str(sum(case.skipped for case in cases)),
    }


def _fill(element: Element, case: Case) -> None:
    detail = printable(case.detail)
    if case.failure:
        SubElement(element, "failure", type=case.failure, message=detail).text = detail
    elif case.skipped:
        SubElement(element, "skipped", message=detail)
    else:
        SubElement(element, "system-out").text = detail
