"""A report as JUnit XML: a suite for each target.

An expected failure is skipped, as in pytest. So is a case that only ran, since nothing checked it.
"""

import re
from xml.etree import ElementTree

from ireefleet.reports.wording import owner_of, verdict_of
from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome, is_failure
from ireefleet_jobs.base.text import printable
from ireefleet_jobs.results.report import Report, Result

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_UNCHECKED = (Outcome.SKIPPED, Outcome.RAN)


def junit_xml(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=_text(report.name))
    suites: dict[str, ElementTree.Element] = {}
    names = set()
    for result in report.results:
        if result.column not in suites:
            suites[result.column] = ElementTree.SubElement(
                root, "testsuite", name=_text(result.column)
            )
        name = f"{result.program}/{result.case}" if result.case else result.program
        name += f" on {result.device_id}" * ((result.column, name) in names)
        names.add((result.column, name))
        _add_case(suites[result.column], name, result)
    if not report.state.is_finished:
        suites[""] = _add_unfinished(root, report)
    for element in (root, *suites.values()):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_unfinished(root: ElementTree.Element, report: Report) -> ElementTree.Element:
    """Add a suite with one error, or the results so far would read as all there are."""
    name = _text(report.name)
    suite = ElementTree.SubElement(root, "testsuite", name=name)
    case = ElementTree.SubElement(suite, "testcase", classname=name, name="the rest of the job")
    ElementTree.SubElement(case, "error", type=report.state, message="The job is unfinished.")
    return suite


def _add_case(suite: ElementTree.Element, name: str, result: Result) -> None:
    case = ElementTree.SubElement(
        suite, "testcase", classname=_text(result.column), name=_text(name)
    )
    tag = "error" if result.outcome in NO_VERDICT else "failure"
    if result.as_expected:
        tag = "skipped" if is_failure(result.outcome) or result.outcome in _UNCHECKED else ""
    if tag:
        first_line = result.message.partition("\n")[0]
        if result.outcome == Outcome.RAN and not first_line:
            first_line = "Nothing said which outputs are right."
        headline = f"{verdict_of(result)}: {first_line}".removesuffix(": ")
        detail = ElementTree.SubElement(case, tag, type=result.outcome, message=_text(headline))
        detail.text = _text(result.message)
    facts = (result.outcome, "emulated" * result.emulated, f"result {result.id}", owner_of(result))
    said = "; ".join(filter(None, facts))
    notes = [said, *result.warnings]
    ElementTree.SubElement(case, "system-out").text = _text("\n".join(notes))


def _text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))  # XML 1.0 has no way to spell these.
