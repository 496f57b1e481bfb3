"""The JSON Schema of job files, for editors. Run this module to print it."""

import json
from typing import Any

from ireefleet_jobs.spec.job_spec import JobSpec

_PYTHON_BOUNDS = ("gt", "ge", "lt", "le")


def job_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | dict(_loosened(JobSpec.model_json_schema()))


def _loosened(schema: Any) -> Any:
    """Let a schema take a single value where it wants a list, as the reader does."""
    if isinstance(schema, list):
        return [_loosened(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {k: _loosened(v) for k, v in schema.items() if k != "title" and k not in _PYTHON_BOUNDS}
    if kept.get("type") != "array":
        return kept
    listed = {key: kept.pop(key) for key in ("type", "items")}
    return kept | {"anyOf": [listed, listed["items"]]}


if __name__ == "__main__":
    print(json.dumps(job_schema(), indent=1))
