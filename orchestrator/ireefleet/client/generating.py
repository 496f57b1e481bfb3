"""Generate text in this process, with a module that the fleet has compiled."""

import warnings
from pathlib import Path

from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.protocol.prompts import PROMPT
from ireefleet_jobs.protocol.records import BuiltModule
from ireefleet_jobs.resolve.job import Sample, SampleFile
from ireefleet_jobs.spec.frontends import install_command
from ireefleet_jobs.spec.job_spec import Case
from ireefleet_jobs.spec.samples import usual_new_tokens
from ireefleet_jobs.tensors.types import Array, TensorType
from ireefleet_workers.runner.decoding import require_room
from ireefleet_workers.runner.execute import LoadedModule
from ireefleet_workers.runner.generating import ModuleSteps


class TextGenerator:
    def __init__(self, loaded: LoadedModule, module: BuiltModule, preprocessor: Path) -> None:
        try:
            from ireefleet_workers.frontends.hf.preprocessor import Preprocessor
        except ImportError:
            raise RequestError(
                f"A prompt needs a tokenizer. Run: {install_command('hf')}"
            ) from None
        assert module.decoding
        self._loaded = loaded
        self._rules = module.decoding.for_a_runner()
        self._preprocessor = Preprocessor(preprocessor, None)
        self._first_function = next(each for each in module.functions if each.name != "decode")

    def generate(self, case: Case) -> str:
        most = case.max_new_tokens or usual_new_tokens(has_file=not case.prompt)
        try:
            prompt = self._prompt_of(case)
            require_room(self._rules, prompt, most)
        except (OSError, ValueError) as error:
            raise RequestError(f"Nothing was generated. {error}") from None
        tokens = ModuleSteps(self._loaded, self._rules).generate(prompt, most)
        return self._preprocessor.text_of(tokens)

    def _prompt_of(self, case: Case) -> Array:
        paths = {"image": case.image, "audio": case.audio}
        contents = {kind: Path(path).read_bytes() for kind, path in paths.items() if path}
        files = {k: SampleFile(name=k, digest=digest_of(data)) for k, data in contents.items()}
        sample = Sample.model_validate({"text": case.prompt, **files})
        made = self._preprocessor.prompt_of(sample, list(contents.values()))
        for warning in made.warnings:
            warnings.warn(warning, stacklevel=4)
        prompt, taken = made.arrays[PROMPT], self._first_function.inputs[0].type
        if files and TensorType.of(prompt) != taken:
            raise ValueError(f"it gives {TensorType.of(prompt)}, and the module takes {taken}.")
        return prompt
