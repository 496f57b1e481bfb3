"""A Hugging Face model as the graph of its exported program."""

from ireefleet_workers.frontends import Source
from ireefleet_workers.frontends.graphs import ProgramGraph
from ireefleet_workers.frontends.graphs.torch import TorchGraph
from ireefleet_workers.frontends.hf import FRONTEND


def read(source: Source, function: str) -> ProgramGraph:
    if source.model.generator:  # Its writes to the cache are outputs here, so that they count.
        program = FRONTEND.generator(source).export(function, in_place=False)
        return TorchGraph(program, source.model.name)
    return TorchGraph(FRONTEND.program(source), source.model.name)
