"""The table of workflows. A new one is a module here that implements `Workflow`, and a row."""

from ireefleet_jobs.base.errors import SpecError, suggest
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.planning.workflows.bisect import BisectWorkflow
from ireefleet_jobs.planning.workflows.explain import ExplainWorkflow
from ireefleet_jobs.planning.workflows.workflow import Workflow
from ireefleet_jobs.resolve.job import Job, StoredWorkflow
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.spec.job_spec import WorkflowRequest

WORKFLOWS: dict[str, type[Workflow]] = {
    "bisect": BisectWorkflow,
    "explain": ExplainWorkflow,
}


def workflow_job(wanted: WorkflowRequest, resolver: Resolver) -> tuple[Job, set[Digest]]:
    """With the files that it needs beside the submission's."""
    if wanted.kind not in WORKFLOWS:
        problem = f"unknown workflow '{wanted.kind}'. {suggest(wanted.kind, WORKFLOWS)}"
        raise SpecError(problem, ("workflow", "kind"))
    workflow = WORKFLOWS[wanted.kind].prepare(wanted.settings, resolver)
    return job_of(workflow), workflow.files()


def job_of(workflow: Workflow) -> Job:
    kind = next(name for name, each in WORKFLOWS.items() if isinstance(workflow, each))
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
    return WORKFLOWS[stored.kind].model_validate(stored.definition)
