"""The parts of a GPURecoveryPlan that configure the actions which work on a node from outside."""

from enum import StrEnum
from typing import Annotated, ClassVar

from msgspec import Meta

from gpufleet.api.images import MAX_REFERENCE_LENGTH, REFERENCE_PATTERN
from gpufleet.api.meta import Model, doc, rule
from gpufleet.api.stack.component import PodToleration

# In a BMC's address or its Secret's name, this stands for the node's name.
NODE_PLACEHOLDER = "{node}"
_NAME = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
# A fixed domain must follow the node's name. Otherwise whoever names a node would choose the host.
_HOST = r"(([-.a-zA-Z0-9]*\{node\}[-a-zA-Z0-9]*\.)?[a-zA-Z][-.a-zA-Z0-9]*|[0-9][-.a-zA-Z0-9]*|\[[0-9a-fA-F:]+\])"
_ADDRESS = rf"^https://{_HOST}(:[0-9]{{1,5}})?(/redfish/v1/Systems/([-_.a-zA-Z0-9]|\{{node\}})+)?/?$"
_Address = Annotated[str, Meta(pattern=_ADDRESS, max_length=512)]
_Word = Annotated[str, Meta(max_length=16384)]


class PowerCycle(Model):
    """How to reach each node's BMC through Redfish. Nothing that a node can write is used to find it."""

    RULES: ClassVar = (
        rule(
            ".address",
            "has(self.address) || has(self.addresses) && size(self.addresses) > 0",
            "is needed, unless addresses lists the nodes",
        ),
        rule(".address", "!has(self.address) || self.address.contains('{node}')", "must contain {node}"),
        rule(
            ".insecureSkipVerify",
            "!(has(self.caConfigMap) && has(self.insecureSkipVerify) && self.insecureSkipVerify)",
            "cannot be combined with caConfigMap",
        ),
    )
    credentials_secret: Annotated[
        str,
        doc(
            "A Secret in gpufleet's namespace with the keys username and password. It may contain `{node}`.",
            pattern=r"^[a-z0-9]([-.a-z0-9]|\{node\})*$",
            max_length=253,
        ),
    ]
    address: Annotated[
        _Address | None,
        doc("Such as `https://{node}.bmc.example.com`. If a BMC has several systems, add `/redfish/v1/Systems/ID`."),
    ] = None
    addresses: Annotated[
        dict[str, _Address], doc("Addresses by node name, which come before `address`.", max_length=5000)
    ] = {}
    ca_config_map: Annotated[
        str,
        doc("A ConfigMap in gpufleet's namespace whose key ca.crt holds the BMCs' CA.", pattern=_NAME, max_length=253),
    ] = ""
    insecure_skip_verify: Annotated[
        bool, doc("Accept any TLS certificate. Whoever can answer at a BMC's address then gets the password.")
    ] = False


class Provider(StrEnum):
    KARPENTER = "Karpenter"
    CLUSTER_API = "ClusterAPI"


class ReplaceNode(Model):
    """Who replaces a node's machine. The chart's `operator.replaceNodes` must grant the rights."""

    RULES: ClassVar = tuple(
        rule(
            f".{name}",
            f"has(self.{name}) == (self.provider == 'ClusterAPI')",
            "is needed for ClusterAPI, and not allowed for Karpenter",
        )
        for name in ("clusterName", "clusterNamespace")
    )
    provider: Annotated[Provider, doc("Karpenter's NodeClaim, or Cluster API's Machine, is deleted.")]
    cluster_name: Annotated[str, doc("For ClusterAPI: this cluster's Cluster.", pattern=_NAME, max_length=63)] = ""
    cluster_namespace: Annotated[str, doc("That Cluster's namespace.", pattern=_NAME, max_length=63)] = ""


class Effect(StrEnum):
    """What the user's Job does to the node, and so what proves that it worked."""

    REBOOT = "Reboot"
    REPLACE = "Replace"
    NOTIFY = "Notify"


class RunJob(Model):
    """Your own Job, for a cloud's API or a ticket. It runs once in gpufleet's namespace, on another node."""

    image: Annotated[str, doc("Its image.", pattern=REFERENCE_PATTERN, max_length=MAX_REFERENCE_LENGTH)]
    effect: Annotated[
        Effect,
        doc("Reboot is proven by a new boot id, and Replace by a new machine. Notify drains and repairs nothing."),
    ]
    command: Annotated[tuple[_Word, ...], doc("As in a container.", max_length=64)] = ()
    args: Annotated[tuple[_Word, ...], doc("As in a container.", max_length=64)] = ()
    env_secret: Annotated[str, doc("A Secret whose keys become variables.", pattern=_NAME, max_length=253)] = ""
    service_account_name: Annotated[
        str, doc("Its ServiceAccount. Without one, the pod gets no token.", pattern=_NAME, max_length=253)
    ] = ""
    pull_secret: Annotated[str, doc("A Secret that pulls the image.", pattern=_NAME, max_length=253)] = ""
    pod_labels: Annotated[dict[str, str], doc("More labels, as a workload identity may need.", max_length=32)] = {}
    node_selector: Annotated[dict[str, str], doc("Labels of the nodes that it may run on.", max_length=32)] = {}
    tolerations: Annotated[tuple[PodToleration, ...], doc("As in a pod.", max_length=32)] = ()
