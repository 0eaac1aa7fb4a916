"""The NetworkPolicies of a workload namespace. Each selects only the agent's pods."""

from gpufleet.api.meta import Manifest
from gpufleet.dispatch.agent.labels import AGENT
from gpufleet.dispatch.agent.settings import Settings
from gpufleet.dispatch.agent.writes import manifest

_INTERNAL = {
    "0.0.0.0/0": ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"],
    "::/0": ["fc00::/7", "fe80::/10"],
}


def network_policies(namespace: str, settings: Settings) -> list[Manifest]:
    specs = {f"nvcf-custom-{name}": spec for name, spec in settings.network_policies.items()}
    if settings.default_network_policies:
        internet = [{"ipBlock": {"cidr": everywhere, "except": inside}} for everywhere, inside in _INTERNAL.items()]
        dns = [{"port": 53, "protocol": each} for each in ("UDP", "TCP")]
        specs["allow-egress-internet-no-internal-no-api"] = {
            "policyTypes": ["Egress"],
            "egress": [{"to": internet}, {"ports": dns}],
        }
        # Callers and monitoring, but no other instance.
        others = {
            "namespaceSelector": {},
            "podSelector": {"matchExpressions": [{"key": AGENT, "operator": "DoesNotExist"}]},
        }
        specs["allow-ingress-monitoring"] = {"policyTypes": ["Ingress"], "ingress": [{"from": [others]}]}
        if namespace != settings.workload_namespace:
            specs["allow-egress-intra-namespace"] = {
                "policyTypes": ["Ingress", "Egress"],
                "ingress": [{"from": [{"podSelector": {}}]}],
                "egress": [{"to": [{"podSelector": {}}]}],
            }
    policies = []
    for name, spec in specs.items():
        selector = spec.get("podSelector") or {}
        ours = selector | {"matchLabels": selector.get("matchLabels", {}) | {AGENT: settings.workload_namespace}}
        policies.append(manifest("networking.k8s.io/v1", "NetworkPolicy", name, spec=spec | {"podSelector": ours}))
    return policies
