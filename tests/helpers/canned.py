"""A stand-in for the whole fleet, which gives a `Plan` canned answers and starts no process."""

from dataclasses import dataclass, field

from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.devices.inventory import CodeTarget, Device, Node
from ireefleet_jobs.planning.matching import placements_for
from ireefleet_jobs.planning.plan import Plan
from ireefleet_jobs.planning.window import FlowLimit
from ireefleet_jobs.protocol.building import Compiled, Imported, Lowered
from ireefleet_jobs.protocol.running import Referenced, Verified
from ireefleet_jobs.protocol.tasks import Answer, FinishedTask
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.results.report import Output
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.sources import StoredTensor
from ireefleet_jobs.tensors.traits import Traits
from ireefleet_jobs.tensors.types import TensorType

RELEASE = "3.14.0"
TELLING = Traits(dtype="f32", peak=1.0)
SOURCES = {"a.mlir": b"func.func @main() { return }", "a.onnx": b"\x08\x08\x12\x00"}


def function(type="4xf32"):
    tensor = (Argument(type=TensorType.parse(type)),)
    return Function(name="main", inputs=tensor, outputs=tensor)


def node(name, arch="znver4", frontends=("mlir", "onnx")):
    cpu = Device(
        id=f"{name}/cpu",
        kind="cpu",
        name=arch,
        arch=arch,
        uri="local-task",
        physical="cpu",
        facts={"machine": "x86_64", "feature_changes": ""},
    )
    software = dict.fromkeys((f"iree {RELEASE}", *frontends), "build")
    return Node(name=name, slots=2, memory=1 << 34, devices=(cpu,), software=software)


def job_of(text, folder):
    for name, content in SOURCES.items():
        (folder / name).write_bytes(content)
    (folder / "job.toml").write_text(text)
    packer = FilePacker(folder / "packed")
    submission = PreparedSubmission([folder / "job.toml"], packer).submission
    return Resolver(submission, packer.open, RELEASE, 0).job()


def digest(thing):
    return digest_of(repr(thing).encode())


def referenced(request, traits=TELLING):
    outputs = [StoredTensor(type=c.inputs[0].type, digest=digest(c)) for c in request.calls]
    return Referenced(outputs=[[each] for each in outputs], traits=[[traits] for _ in outputs])


def verified(request, gives="the same"):
    is_expected = any(call.expect is not None for call in request.execution.calls)
    return Verified(compared=is_expected, outputs=[Output(type="4xf32", artifact=digest(gives))])


@dataclass
class CannedFleet:
    """Every task succeeds, unless `answers` has a function for its step that gives an answer.

    Such a function takes the request and the device's id.
    """

    nodes: list = field(default_factory=lambda: [node("one")])
    functions: tuple = (function(),)
    answers: dict = field(default_factory=dict)
    asked: list = field(default_factory=list)
    keys: list = field(default_factory=list)

    def run(self, job, job_id="job", newest_first=False):
        """Give the results in the job's order. The clock jumps, so that no search waits."""
        plan, verdicts = Plan(job_id, job), []
        for now in range(0, 10**9, 10**6):
            progress = plan.advance(self.nodes, now, FlowLimit())
            verdicts += progress.verdicts
            if plan.is_finished:
                return [each.result for each in sorted(verdicts, key=lambda v: v.position)]
            for key in sorted(progress.tasks, reverse=newest_first):
                self.keys.append(key)
                plan.task_finished(key, self._finish(progress.tasks[key]))
        raise AssertionError("The plan waits for something that never comes.")

    def requests(self, step):
        return [each for each in self.asked if each.step is step]

    def _finish(self, task):
        self.asked.append(task.request)
        placement = placements_for(task.needs, self.nodes)[0]
        device_id = placement.device and placement.device.id
        answer = self.answers.get(task.request.step, lambda *_: None)(task.request, device_id)
        answer = answer or self._usual_answer(task.request)
        return FinishedTask(len(self.asked), answer, placement.node.name, device_id)

    def _usual_answer(self, request):
        match request.step:
            case Step.IMPORT:
                return Imported(name="a.mlir", digest=digest(request), functions=self.functions)
            case Step.LOWER:
                return Lowered(digest=digest(request))
            case Step.COMPILE:
                code = (CodeTarget(kind="cpu", machine="x86_64"),)
                return Compiled(digest=digest(request), functions=self.functions, code=code)
            case Step.REFERENCE:
                return referenced(request)
            case Step.VERIFY:
                return verified(request)
            case Step.INSTALL | Step.REPRODUCE:
                return Answer()
            case _:
                raise AssertionError(f"No answer is canned for {request.step}.")
