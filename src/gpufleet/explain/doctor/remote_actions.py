"""Checks that the plans' power cycles, replacements and Jobs have what they need, before a node is dead."""

import asyncio
from collections.abc import Iterable, Sequence

from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Object
from gpufleet.api.recoveryplan import GPURecoveryPlan, Remedy, plan_for
from gpufleet.api.remote_actions import PowerCycle, Provider, ReplaceNode, RunJob
from gpufleet.explain.doctor.release import Release
from gpufleet.explain.doctor.result import Level, Result, listing, unread
from gpufleet.explain.installation import OPERATOR
from gpufleet.fleet.reader import Gap, Reader
from gpufleet.kube.access import Right, User, is_allowed
from gpufleet.kube.types.config import ConfigMap, Secret
from gpufleet.kube.types.core import Node, ServiceAccount
from gpufleet.kube.types.pod import SlimPod
from gpufleet.operator.repair.remote.power_cycle import address_of, secret_of
from gpufleet.operator.repair.remote.replacement import KINDS

# With a Secret for each node, only this many are looked up.
MAX_SECRETS = 16


async def check_remote_actions(reader: Reader, release: Release) -> list[Result]:
    plans, results = await reader.list(GPURecoveryPlan) or [], list[Result]()
    for plan in plans:
        spec, found = plan.spec, dict[str, list[Result]]()
        if spec.power_cycle:
            nodes = await _nodes_of(reader, plan, plans)
            found[Remedy.POWER_CYCLE] = await _check_power_cycle(reader, release, spec.power_cycle, nodes)
        if spec.run_job:
            found[Remedy.RUN_JOB] = await _check_job(reader, release, spec.run_job)
        if spec.replace_node:
            found[Remedy.REPLACE_NODE] = await _check_replacement(reader, release, spec.replace_node)
        for action, problems in found.items():
            for result in problems or [Result("", Level.OK, "nothing that it needs in the cluster is missing")]:
                message = f"plan {plan.name}: {result.message}"
                results.append(Result(str(action), result.level, message, result.fix, result.nodes))
    return results


async def _nodes_of(reader: Reader, plan: GPURecoveryPlan, plans: Sequence[GPURecoveryPlan]) -> list[Node] | None:
    nodes, gpu_nodes = await asyncio.gather(reader.list(Node), reader.list(GPUNode))
    if nodes is None or gpu_nodes is None:
        return None
    gpus = {gpu_node.name: gpu_node.status.gpus for gpu_node in gpu_nodes}
    return [
        node
        for node in nodes
        if any(plan_for(plans, gpu, node.metadata.labels) is plan for gpu in gpus.get(node.name, ()))
    ]


async def _check_power_cycle(
    reader: Reader, release: Release, settings: PowerCycle, nodes: list[Node] | None
) -> list[Result]:
    if nodes is None:
        return [unread("", "its nodes")]
    names, namespace = [node.name for node in nodes], release.namespace
    operators = await reader.list(SlimPod, namespace, labels=OPERATOR) or ()
    troubles = [
        (
            [name for name in names if not address_of(settings, name)],
            "no BMC is known for these nodes",
            "add them to powerCycle.addresses",
        ),
        (
            [node.name for node in nodes if not node.status.node_info.system_uuid],
            "these nodes report no system UUID, so their BMCs cannot be identified",
            "use run-job for them",
        ),
        (
            sorted({pod.spec.node_name for pod in operators}.intersection(names)),
            "the operator runs on these nodes, and does not switch its own node off",
            "move it to nodes without GPUs with the chart's operator.nodeSelector",
        ),
    ]
    results = [Result("", Level.WARNING, message, fix, affected) for affected, message, fix in troubles if affected]
    if settings.insecure_skip_verify:
        message = "the BMCs' certificates are not verified, so whoever can answer at their addresses gets the password"
        results.append(Result("", Level.WARNING, message, "name their CA in powerCycle.caConfigMap"))
    secrets = sorted({secret_of(settings, name) for name in names})[:MAX_SECRETS]
    results += await _missing(reader, Secret, namespace, secrets, ("username", "password"))
    return results + await _missing(reader, ConfigMap, namespace, [settings.ca_config_map], ("ca.crt",))


async def _check_job(reader: Reader, release: Release, settings: RunJob) -> list[Result]:
    secrets = await _missing(reader, Secret, release.namespace, [settings.env_secret, settings.pull_secret])
    return secrets + await _missing(reader, ServiceAccount, release.namespace, [settings.service_account_name])


async def _check_replacement(reader: Reader, release: Release, settings: ReplaceNode) -> list[Result]:
    kind = KINDS[settings.provider].KIND
    containers = release.operator.spec.template.spec.containers if release.operator else ()
    elsewhere = any(word.startswith("--management-kubeconfig") for container in containers for word in container.args)
    if elsewhere and settings.provider is Provider.CLUSTER_API:
        return [Result("", Level.UNKNOWN, "its Machines are in a management cluster, which is not checked")]
    if isinstance(served := await reader.read(kind.api_version, reader.client.discover(kind)), Gap):
        return [unread("", kind.api_version)]
    if not served:
        fix = "correct replaceNode.provider, or name the management cluster in operator.replaceNodes.managementSecret"
        return [Result("", Level.WARNING, f"the cluster has no {kind.name} resource", fix)]
    operator = User.service_account(release.namespace, "gpufleet-operator")
    rights = [Right.on(verb, kind, settings.cluster_namespace) for verb in ("list", "delete")]
    allowed = [
        await reader.read_or_none("subjectaccessreviews", is_allowed(reader.client, right, operator))
        for right in rights
    ]
    if None in allowed:
        return [unread("", "the operator's rights")]
    lacking = listing(right for right, has in zip(rights, allowed, strict=True) if not has)
    fix = "grant that with the chart's value operator.replaceNodes"
    return [Result("", Level.WARNING, f"the operator may not {lacking}", fix)] if lacking else []


async def _missing(
    reader: Reader, cls: type[Object], namespace: str, names: Iterable[str], keys: Sequence[str] = ()
) -> list[Result]:
    results = []
    for name in filter(None, names):
        title = f"{cls.KIND.name} {namespace}/{name}"
        if isinstance(found := await reader.get(cls, name, namespace), Gap):
            return [unread("", title)]
        files = found.files if isinstance(found, Secret | ConfigMap) else {}
        if not found or not all(map(files.get, keys)):
            with_keys = f" with {' and '.join(keys)}" if keys else ""
            results.append(Result("", Level.WARNING, f"there is no {title}{with_keys}", "create it"))
    return results
