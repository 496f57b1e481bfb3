"""Read a `.pt2` file, also one whose results are of classes that only its author has."""

import collections
import json
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ireefleet_workers.frontends import Source
from ireefleet_workers.runner.wire import RefusedError


def read_program(source: Source) -> Any:
    try:
        _register_stand_ins(source)
        return torch.export.load(source.path)
    except Exception as error:
        raise RefusedError(
            f"torch {torch.__version__} cannot load {source.model.name}: it is damaged, or from "
            f"another release. Export it again.\n{error}"
        ) from None


def _register_stand_ins(source: Source) -> None:
    """torch needs a class for each name in the signature. Only their fields matter to us."""
    with zipfile.ZipFile(source.path) as archive:
        names = [name for name in archive.namelist() if name.endswith("models/model.json")]
        modules = [json.loads(archive.read(name))["graph_module"] for name in names]
    for module in modules:
        for name, named in module.get("treespec_namedtuple_fields", {}).items():
            if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                stand_in = collections.namedtuple("StandIn", named["field_names"])  # type: ignore[misc]
                pytree._register_namedtuple(stand_in, serialized_type_name=name)
        signature = module["module_call_graph"][0]["signature"]
        for side in ("in_spec", "out_spec"):
            for name in _types_in(json.loads(signature[side])[1]):
                if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                    _register_record(name)


def _types_in(spec: dict[str, Any]) -> Iterator[str]:
    if spec["type"]:
        yield spec["type"]
    for child in spec["children_spec"]:
        yield from _types_in(child)


def _register_record(name: str) -> None:
    class Record:
        def __init__(self, values: Any, context: Any) -> None:
            self.values, self.context = list(values), context

        def with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
            """A dataclass notes its fields in a pair of lists, and a kind of dict in one."""
            listed = self.context if isinstance(self.context, list) else []
            fields = listed[0] if listed and isinstance(listed[0], list) else listed
            keys = fields if len(fields) == len(self.values) else range(len(self.values))
            return list(zip(map(pytree.MappingKey, keys), self.values, strict=True)), self.context

    pytree.register_pytree_node(
        Record,
        lambda record: (record.values, record.context),
        Record,
        serialized_type_name=name,
        flatten_with_keys_fn=Record.with_keys,
    )
