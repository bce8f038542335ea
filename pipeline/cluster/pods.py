"""What Kubeflow's spec says of a step's pod, in the form of its Kubernetes extension."""

from collections import defaultdict
from typing import Any

from maskline.modules.config.cloud import CloudConfig, Resources


def pod_of(step: str, cloud: CloudConfig) -> dict[str, Any]:
    """Empty if there is nothing to say."""
    own, keys = cloud.resources.get(step, Resources()), defaultdict(list)
    for variable, place in cloud.secrets.items():
        secret, _, key = place.partition("/")
        keys[secret].append({"secretKey": key, "envVar": variable})
    nodes = cloud.node_selector | own.node_selector
    pod = {
        "podMetadata": {"labels": dict(cloud.labels)} if cloud.labels else None,
        "pvcMount": [{"constant": claim, "mountPath": path} for claim, path in cloud.volumes.items()],
        "secretAsEnv": [{"secretName": secret, "keyToEnv": pairs} for secret, pairs in keys.items()],
        "nodeSelector": {"labels": nodes} if nodes else None,
        "tolerations": [item.for_kubernetes() for item in (*cloud.tolerations, *own.tolerations)],
        "imagePullSecret": [{"secretName": secret} for secret in cloud.pull_secrets],
    }
    return {name: value for name, value in pod.items() if value}
