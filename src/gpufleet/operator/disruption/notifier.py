"""Copies the holds' notices to an annotation on every pod of the job that has asked for notice, and removes it again.

It watches only the pods that have the label. Their answers wake the holds that wait for them.
"""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from http import HTTPStatus

from gpufleet.api.nodehold import JobNotice, NodeHold, NoticeCause
from gpufleet.api.notice import NOTICE_ANNOTATION, NOTICE_LABEL, deadline_in, notice_text
from gpufleet.fleet.caches import Fleet
from gpufleet.fleet.jobs import event_targets
from gpufleet.fleet.why.finding import at
from gpufleet.kube.client import ApiError
from gpufleet.kube.controller import Controller
from gpufleet.kube.events import record_event
from gpufleet.kube.process import Process
from gpufleet.kube.types.pod import BOUND_PODS, Pod, PodSpec
from gpufleet.operator.disruption.grace import covers, job_name, notice_order

REASON = "EvictionNotice"
WORKERS = 4
# A notice that is over stays this long, so that the kubelet has time to write even one that gave no time.
LINGER = timedelta(seconds=60)


def notice_to_show(pod: Pod, notices: Sequence[JobNotice], now: datetime) -> JobNotice | None:
    """Returns the notice that the pod is to be given now. One that is over is never delivered late."""
    meant = [notice for notice in notices if covers(notice, pod)]
    if running := [notice for notice in meant if now < notice.deadline and notice.given_at < notice.deadline]:
        # The job must not save its state after one of its GPUs has failed.
        first = min(running, key=notice_order)
        failed = (each for each in meant if each.cause is NoticeCause.GPU_FAILED and each.deadline >= first.given_at)
        return max(failed, key=notice_order, default=first)
    at_once = (notice for notice in meant if notice.deadline <= notice.given_at and now < notice.deadline + LINGER)
    return max(at_once, key=notice_order, default=None)


def removal_time(pod: Pod, notices: Sequence[JobNotice], now: datetime) -> datetime | None:
    """Returns when to remove the annotation of a pod that has no notice to be given. None means to leave it."""
    text = pod.metadata.annotations.get(NOTICE_ANNOTATION)
    # A hold counts on the annotation as proof that the pod has heard its notice.
    if text is None or any(covers(notice, pod) and notice.given_at < notice.deadline for notice in notices):
        return None
    deadline = deadline_in(text)
    return deadline + LINGER if deadline and deadline <= now else now


class Notifier:
    """Calls `wake(node)` when something changes that a hold on that node may be waiting for."""

    def __init__(self, process: Process, fleet: Fleet, wake: Callable[[str], None]) -> None:
        self.controller = Controller("notices", self._reconcile, workers=WORKERS, clock=process.clock)
        self._client, self._clock, self._fleet, self._wake = process.client, process.clock, fleet, wake
        self._pods = process.watch(Pod, labels=NOTICE_LABEL, fields=BOUND_PODS, shrink=_drop_spec)
        self._pods_by_job = self._pods.index(lambda pod: [job_name(pod.metadata)])
        self._holds_by_job = fleet.holds.index(lambda hold: [notice.job for notice in _notices_of(hold)])
        self._pods.subscribe(self._pod_changed)
        fleet.holds.subscribe(self._hold_changed)

    def listeners(self, job: str) -> list[Pod]:
        return self._pods_by_job[job]

    def notices(self, job: str) -> list[JobNotice]:
        return [notice for hold in self._holds_by_job[job] for notice in _notices_of(hold) if notice.job == job]

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            job = job_name(pod.metadata)
            if job in self._holds_by_job or NOTICE_ANNOTATION in pod.metadata.annotations:
                self.controller.queue.add(job)
            for hold in self._holds_by_job[job]:
                self._wake(hold.spec.node)

    def _hold_changed(self, old: NodeHold | None, new: NodeHold | None) -> None:
        before, after = _notices_of(old), _notices_of(new)
        for job in {notice.job for notice in (*before, *after) if (notice in before) != (notice in after)}:
            self.controller.queue.add(job)
            for pod in self._pods_by_job[job]:
                if pod.spec.node_name in self._fleet.holds_by_node:
                    self._wake(pod.spec.node_name)

    async def _reconcile(self, job: str) -> float | None:
        now, notices = self._clock.now(), self.notices(job)
        changes: list[tuple[Pod, JobNotice | None]] = []
        later = []
        for pod in self._pods_by_job[job]:
            if notice := notice_to_show(pod, notices, now):
                if pod.metadata.annotations.get(NOTICE_ANNOTATION) != notice_text(notice):
                    changes.append((pod, notice))
                later.append(notice.deadline if now < notice.deadline else notice.deadline + LINGER)
            elif due := removal_time(pod, notices, now):
                changes += [(pod, None)] if due <= now else []
                later += [due] if due > now else []
        # A hold that waits for nobody may have gone by the time that the pods are annotated.
        holds = self._holds_by_job[job]
        results = await asyncio.gather(*(self._annotate(pod, notice) for pod, notice in changes))
        for pod, notice in changes:
            if notice:
                await self._tell_job(pod, notice, holds)
                break
        if error := next(filter(None, results), None):
            raise error
        return (min(later) - now).total_seconds() if later else None

    async def _annotate(self, pod: Pod, notice: JobNotice | None) -> ApiError | None:
        """Returns the error if the write fails, so that one pod cannot keep the notice from the others."""
        # The UID keeps the notice off a new pod of the same name.
        metadata = {"uid": pod.metadata.uid, "annotations": {NOTICE_ANNOTATION: notice and notice_text(notice)}}
        try:
            written = await self._client.patch(pod, {"metadata": metadata})
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            if notice:
                note = f"Could not give pod {pod.name} notice of an eviction: {error}"
                await record_event(self._client, pod, "NoticeFailed", note, warning=True)
            return error
        # The watch does not show a pod that has finished meanwhile.
        if not written.finished:
            await self._pods.catch_up(written)
        return None

    async def _tell_job(self, pod: Pod, notice: JobNotice, holds: Sequence[NodeHold]) -> None:
        hold = min((hold for hold in holds if notice in hold.status.notices), key=lambda hold: hold.name)
        when = f"at {at(notice.deadline)}, or as soon as all have saved a checkpoint"
        note = (
            f"NodeHold {hold.name} evicts pods of this job from {hold.spec.node} "
            f"{when if notice.given_at < notice.deadline else 'now'}. Cause: {hold.spec.reason or notice.cause}"
        )
        for target in event_targets(pod.metadata)[-1:] or [pod.as_owner()]:
            await record_event(self._client, pod, REASON, note, warning=True, owner=target)


def _notices_of(hold: NodeHold | None) -> Sequence[JobNotice]:
    return hold.status.notices if hold and hold.admitted else ()


def _drop_spec(pod: Pod) -> None:
    pod.spec = PodSpec(node_name=pod.spec.node_name)
