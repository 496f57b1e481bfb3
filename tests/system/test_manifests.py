"""deploy/kuberay.yaml against Kubernetes' schemas, KubeRay's rules and Ray's own reading of it."""

from importlib import metadata

import jsonschema
import kubernetes_validate
import pytest
from deployment import manifests

KUBERNETES = "1.33"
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


@pytest.mark.slow
def test_all_else_keeps_kubernetes_schemas():
    documents = manifests()
    spec = documents.pop("RayCluster")["spec"]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])
    ]
    for document in (*documents.values(), *pods):
        kubernetes_validate.validate(document, KUBERNETES, strict=True)
    pods[0]["spec"]["containers"][0]["environment"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pods[0], KUBERNETES, strict=True)


def test_rays_autoscaler_reads_each_groups_labels_and_resources():
    from ray.autoscaler._private.kuberay import autoscaling_config

    cluster = manifests()["RayCluster"]
    cluster["metadata"]["namespace"] = "default"
    types = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)[
        "available_node_types"
    ]
    assert [(types[n]["labels"], types[n]["resources"].get("GPU")) for n in ("cpu", "gpu")] == [
        ({"pool": "cpu"}, None),
        ({"pool": "gpu"}, 1),
    ]
