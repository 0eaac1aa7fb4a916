"""Reads the cluster and runs every check of `gpufleet doctor`."""

import asyncio
from collections.abc import Sequence

from gpufleet.api.gpunode import GPUNode
from gpufleet.api.meta import Manifest
from gpufleet.api.names import DRIVER
from gpufleet.api.stack.resource import GPUStack
from gpufleet.explain.doctor import kubernetes, managers, rights
from gpufleet.explain.doctor.crds import check_crds
from gpufleet.explain.doctor.platforms import MANAGED, Platform, Quota, check_platforms, platforms_of
from gpufleet.explain.doctor.release import Release, check_namespace, check_parts, check_pod_creation, find_release
from gpufleet.explain.doctor.remote_actions import check_remote_actions
from gpufleet.explain.doctor.result import Checkup, Level, Result, unread
from gpufleet.explain.installation import server_version, version_of
from gpufleet.fleet.reader import Cause, Reader
from gpufleet.kube.client import Client
from gpufleet.kube.types.core import Node
from gpufleet.kube.types.dra import DeviceClass, SlimSlice
from gpufleet.operator.stack.discovery import discover


async def examine(client: Client, namespace: str, crds: Sequence[Manifest]) -> Checkup:
    """Runs all checks. `namespace` is where gpufleet would be installed if it is not, and `crds` are this version's."""
    version, reader = await server_version(client), Reader(client)
    release = await find_release(reader, namespace)
    checkup = Checkup(version, release.installed, [], [], [], [])
    platforms = await _examine_cluster(reader, checkup, release)
    checkup.findings += await kubernetes.check_autoscaler(reader)
    checkup.findings += check_parts(release)
    if release.installed:
        checkup.findings += await check_pod_creation(reader, release.namespace)
        checkup.findings += await check_remote_actions(reader, release)
    checkup.findings.append(await check_namespace(reader, release, talos=Platform.TALOS in platforms))
    checkup.findings += await check_crds(reader, crds, release)
    checkup.findings += await rights.check_user(reader, release)
    if release.installed:
        checkup.findings += await rights.check_accounts(reader, release, openshift=Platform.OPENSHIFT in platforms)
    # A kind that is not installed is an answer here, not a gap.
    checkup.gaps = [gap for gap in reader.gaps if gap.cause is not Cause.NOT_INSTALLED]
    return checkup


async def _examine_cluster(reader: Reader, checkup: Checkup, release: Release) -> list[Platform]:
    """Adds the results on Kubernetes, its nodes and its platforms to the checkup, and returns the platforms."""
    results, version, part = checkup.findings, checkup.kubernetes, reader.part()
    nodes, gpu_nodes, slices, own_slices, stacks, cluster = await asyncio.gather(
        part.list(Node),
        part.list(GPUNode),
        part.list(SlimSlice, fields=f"spec.driver!={DRIVER}"),
        # A node with MIG has half a megabyte of slices, and only its name is needed.
        part.rows(SlimSlice.KIND, fields=f"spec.driver={DRIVER}"),
        part.list(GPUStack),
        part.read_or_none("vendors' operators", discover(reader.client)),
    )
    inventory = {gpu_node.name: gpu_node for gpu_node in gpu_nodes or ()}
    rivals, publishing = cluster.rivals if cluster else (), {row["Node"] for row in own_slices}
    survey = managers.Survey(nodes or (), inventory, slices or (), stacks or (), rivals, publishing)
    platforms = platforms_of(version, survey.all_nodes, openshift=bool(cluster and cluster.openshift is not None))
    quotas = await reader.list(Quota, release.namespace) if release.installed and Platform.GKE in platforms else None
    results += await kubernetes.check_kubernetes(reader, version, managed=not MANAGED.isdisjoint(platforms))
    results += check_platforms(platforms, survey, quotas)
    checkup.groups, checkup.managers = (
        kubernetes.groups_of(survey.nodes, survey.with_gpus),
        managers.managers_of(survey),
    )
    results += [unread("nodes", "they")] if nodes is None else kubernetes.check_nodes(survey.nodes, survey.with_gpus)
    results += kubernetes.check_sharing(inventory.values())
    conflicts = managers.conflicts_of(survey)
    if part.hidden:
        conflicts.append(unread("conflict", " and ".join(sorted(part.hidden))))
    results += conflicts or [Result("conflict", Level.OK, "no two managers meet on a node")]
    if (classes := await reader.list(DeviceClass)) is None:
        results.append(unread("extended resources", "the DeviceClasses"))
        return platforms
    feature_on = kubernetes.gate_state(results, "DRAExtendedResource")
    results += managers.check_extended_resources(survey, classes, version_of(version), feature_on)
    if feature_on and release.operator and release.operator.names_pool_resources:
        results += managers.check_pool_classes(classes, release.namespace)
    return platforms
