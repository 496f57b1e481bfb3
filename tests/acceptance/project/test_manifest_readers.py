"""deploy/kuberay.yaml against Kubernetes' schemas, and Ray's own reading of it."""

import kubernetes_validate
import pytest
from deployment import manifests

KUBERNETES = "1.33"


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
