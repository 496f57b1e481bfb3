"""deploy/kuberay.yaml against KubeRay's schema and rules."""

from importlib import metadata

import jsonschema
import pytest
from deployment import manifests

TEXTS = {"type": "object", "additionalProperties": {"type": "string"}}
COUNT = {"type": "integer", "minimum": 0}


def closed(required, **properties):
    return {
        "type": "object",
        "required": required,
        "properties": properties,
        "additionalProperties": False,
    }


# The fields of KubeRay 1.5's RayCluster that we may use, with the rules of its operator. Pod
# templates are Kubernetes' own.
GROUP = {
    "template": {"properties": {"spec": {"properties": {"restartPolicy": {"const": "Never"}}}}},
    "labels": TEXTS,
    "rayStartParams": TEXTS | {"not": {"required": ["labels"]}},
}
RAY_CLUSTER = closed(
    ["headGroupSpec"],
    rayVersion={"type": "string"},
    enableInTreeAutoscaling={"type": "boolean"},
    autoscalerOptions=closed(
        [], version={"enum": ["v1", "v2"]}, idleTimeoutSeconds=COUNT, env={"type": "array"}
    ),
    headGroupSpec=closed(["template"], **GROUP),
    workerGroupSpecs={
        "type": "array",
        "items": closed(
            ["groupName", "minReplicas", "maxReplicas", "template"],
            groupName={"type": "string"},
            replicas=COUNT,
            minReplicas=COUNT,
            maxReplicas=COUNT,
            **GROUP,
        ),
    },
)


def test_the_ray_cluster_keeps_kuberays_schema_and_rules():
    spec = manifests()["RayCluster"]["spec"]
    jsonschema.validate(spec, RAY_CLUSTER)
    assert spec["rayVersion"] == metadata.version("ray")
    for group in spec["workerGroupSpecs"]:
        assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]
    spec["workerGroupSpecs"][0]["rayStartParams"]["labels"] = "pool=cpu"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(spec, RAY_CLUSTER)
