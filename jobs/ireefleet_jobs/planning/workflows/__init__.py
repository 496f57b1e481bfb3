"""The table of workflows. A new one is a module here that implements `Workflow`, and a row."""

import pkgutil

from ireefleet_jobs.base.errors import SpecError, suggest
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.planning.workflows.workflow import Workflow
from ireefleet_jobs.resolve.job import Job, StoredWorkflow
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.spec.requests import WorkflowRequest

WORKFLOWS = {
    "bisect": f"{__name__}.bisect:BisectWorkflow",
    "explain": f"{__name__}.explain:ExplainWorkflow",
}
"""Only one that is in use is imported, since every command loads this table."""


def workflow_job(wanted: WorkflowRequest, resolver: Resolver) -> tuple[Job, set[Digest]]:
    """With the files that it needs beside the submission's."""
    if wanted.kind not in WORKFLOWS:
        problem = f"unknown workflow '{wanted.kind}'. {suggest(wanted.kind, WORKFLOWS)}"
        raise SpecError(problem, ("workflow", "kind"))
    workflow = _class_of(wanted.kind).prepare(wanted.settings, resolver)
    job = job_of(wanted.kind, workflow).replace(labels=resolver.submission.spec.labels)
    return job, workflow.files()


def job_of(kind: str, workflow: Workflow) -> Job:
    return Job(
        name=workflow.name,
        priority=workflow.priority,
        cache=True,
        import_only=False,
        keep_outputs=False,
        targets=(),
        programs=(),
        workflow=StoredWorkflow(kind=kind, definition=workflow.model_dump(mode="json")),
    )


def workflow_of(stored: StoredWorkflow) -> Workflow:
    return _class_of(stored.kind).model_validate(stored.definition)


def _class_of(kind: str) -> type[Workflow]:
    found: type[Workflow] = pkgutil.resolve_name(WORKFLOWS[kind])
    return found
