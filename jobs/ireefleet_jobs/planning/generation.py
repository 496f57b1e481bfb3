"""Check a prompt: the reference's generation as a case's calls, and what both sides wrote."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.planning.building import ModelBuild
from ireefleet_jobs.planning.context import BuildContext
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.prompts import prompt_of
from ireefleet_jobs.planning.references import ReferenceOutputs, answered
from ireefleet_jobs.planning.samples import in_words
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import BoundCall, Execution
from ireefleet_jobs.protocol.prompts import Prompt
from ireefleet_jobs.protocol.running import Referenced, ReferenceRequest, Verified
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import Bundling, Model
from ireefleet_jobs.results.report import Generation, ModelAnswer
from ireefleet_jobs.tensors.sources import LiteralTensor, NamedBuffer
from ireefleet_jobs.tensors.types import DTYPES, TensorType


def as_published(model: Model) -> Model:
    """Give the model without the layout for one kind of device, so that all share a reference."""
    if not model.generator:
        return model
    return model.replace(generator=model.generator.replace(is_for_a_cpu=False))


def generate_in_framework(
    context: BuildContext, build: ModelBuild, pending: PendingResult
) -> Flow[ReferenceOutputs]:
    """Have the framework generate, and give its steps as calls that expect its logits.

    Each call is fed the reference's token, so that a near tie cannot lead the two sides apart.
    """
    case, decoding = pending.case, build.imported.decoding
    assert case and case.max_new_tokens and decoding
    prompt = Prompt(decoding=decoding, tensor=prompt_of(case), max_new_tokens=case.max_new_tokens)
    request = ReferenceRequest(
        software=context.framework, model=as_published(build.model), calls=(), prompt=prompt
    )
    done: FinishedTask[Referenced] = yield context.task(request, pending.label)
    pending, answer = pending.after(done), done.answer
    if answer.failure:
        return ReferenceOutputs(pending, failure=answer.failure)
    assert answer.prompt
    functions = {each.name: each for each in build.functions}
    buffers = tuple(
        NamedBuffer(name=name, initial=LiteralTensor(type=type, values="0"))
        for name, type in decoding.buffers.items()
    )
    calls = [
        BoundCall(function=functions[step.function], inputs=(*step.inputs, *buffers))
        for step in answer.steps
    ]
    if context.job.bundling is Bundling.PREPARING:  # The bundle will have no tokenizer.
        pending = yield from _with_texts(
            context, pending, answer.prompt, answer.prompt.reference_tokens
        )
    return replace(answered(pending, calls, answer), prompt=answer.prompt)


def with_generation(
    context: BuildContext,
    build: ModelBuild,
    pending: PendingResult,
    prompt: Prompt,
    verified: Verified,
) -> Flow[PendingResult]:
    """Add what the module wrote. The verdict never depends on that."""
    tokens, theirs = verified.tokens, prompt.reference_tokens
    if not tokens:
        return pending
    is_unreadable = context.job.bundling and tokens != theirs
    if not is_unreadable:
        pending = yield from _with_texts(context, pending, prompt, tokens)
    answer = pending.fields.get("answer") or ModelAnswer(
        got=_listed(tokens), expected=_listed(theirs)
    )
    agreeing = sum(ours == right for ours, right in zip(verified.choices, theirs, strict=True))
    generation = Generation(
        text=answer.got,
        reference_text=answer.expected,
        tokens=len(tokens),
        agreement=agreeing / len(theirs),
        first_difference=first_difference(tokens, theirs),
        flags=context.added_for_generating(build.flags),
    )
    return pending.noting(answer=answer, generation=generation)


def first_difference(tokens: Sequence[int], others: Sequence[int]) -> int | None:
    pairs = enumerate(zip_longest(tokens, others))
    return next((index for index, (one, other) in pairs if one != other), None)


def naming_its_step(failure: Failure, execution: Execution) -> Failure:
    if not execution.prompt or failure.code is not Fault.WRONG_OUTPUT:
        return failure
    return failure.introduced_by(
        f"The logits are first wrong at {step_words(execution, failure.call)}."
    )


def step_words(execution: Execution, index: int) -> str:
    """Word a call of a generation, such as `call 5 (decode), which chooses new token 3`."""
    assert execution.prompt
    token = index - (len(execution.calls) - len(execution.prompt.reference_tokens))
    purpose = f"chooses new token {token + 1}" if token >= 0 else "comes before the first new token"
    return f"call {index + 1} ({execution.calls[index].function.name}), which {purpose}"


def _with_texts(
    context: BuildContext, pending: PendingResult, prompt: Prompt, tokens: Sequence[int]
) -> Flow[PendingResult]:
    got, expected = map(_as_tensor, (tokens, prompt.reference_tokens))
    return (yield from in_words(context, pending, None, ("tokens",), (got,), (expected,)))


def _as_tensor(tokens: Sequence[int]) -> LiteralTensor:
    type = TensorType((len(tokens),), DTYPES["i64"])
    return LiteralTensor(type=type, values=" ".join(map(str, tokens)))


def _listed(tokens: Sequence[int]) -> str:
    return f"(the tokens {' '.join(map(str, tokens))})"
