"""The steps that turn samples into inputs, and outputs into the model's own terms."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.protocol.tasks import Answer, Request
from ireefleet_jobs.resolve.job import Model, Sample
from ireefleet_jobs.results.report import ModelAnswer
from ireefleet_jobs.spec.samples import ModelTask
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.sources import StoredTensor, Tensor


class PreparedSample(Value):
    inputs: dict[str, Tensor] = {}
    """By the preprocessor's names, or in the order of the function's inputs if those are known."""
    problem: str = ""
    """Why it has none."""
    warnings: tuple[str, ...] = ()


class PromptLimits(Value):
    """What a model's config says of the texts that it can take."""

    has_encoder: bool
    most_positions: int | None
    """Of its decoder."""
    most_source_tokens: int | None


class Prepared(Answer):
    task: ModelTask | None = None
    """What the model's outputs mean, if they mean anything that can be put in words."""
    samples: tuple[PreparedSample, ...] = ()
    limits: PromptLimits | None = None
    """If the samples are prompts, and any of them could be prepared."""


class PrepareRequest(Request):
    step = Step.PREPARE
    answer_type = Prepared
    rank = 4
    uses_toolchain = False

    preprocessor: Model
    samples: tuple[Sample, ...]
    arguments: tuple[Argument, ...] | None
    """What the tensors must fit. None for a model that will be traced with them."""
    are_prompts: bool = False

    def own_inputs(self) -> set[Digest]:
        files = (file.digest for sample in self.samples for file in sample.files)
        return {*self.preprocessor.files.values(), *files}


class Interpreted(Answer):
    answer: ModelAnswer | None = None


class InterpretRequest(Request):
    step = Step.INTERPRET
    answer_type = Interpreted
    rank = 0
    uses_toolchain = False

    preprocessor: Model
    task: ModelTask | None
    """None if the one output holds tokens that were generated."""
    text: str | None
    context: str | None
    names: tuple[str, ...]
    got: tuple[Tensor, ...]
    expected: tuple[Tensor, ...]
    """These three are of the outputs."""

    def own_inputs(self) -> set[Digest]:
        stored = (t.digest for t in (*self.got, *self.expected) if isinstance(t, StoredTensor))
        return {*self.preprocessor.files.values(), *stored}
