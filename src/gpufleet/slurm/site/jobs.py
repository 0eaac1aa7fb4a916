"""Creates, follows and deletes all the jobs of a site, and keeps the latest status of each."""

import asyncio
import fcntl
import secrets
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile

import structlog
from msgspec.structs import replace

from gpufleet.api.errors import FleetError, InputError
from gpufleet.kube.telemetry import trace_headers, tracer
from gpufleet.slurm.pod import Pod
from gpufleet.slurm.protocol import CHANGES_WAIT_SECONDS, Changes, PodStatus, Renewal, TokenTimes
from gpufleet.slurm.site import tokens
from gpufleet.slurm.site.admission import Submission, check_identity, check_label
from gpufleet.slurm.site.config import Config
from gpufleet.slurm.site.folder import TRASH, JobFolder
from gpufleet.slurm.site.job import DOUBT_SECONDS, Job, adopt, poll
from gpufleet.slurm.site.plan import Plan, plan_job
from gpufleet.slurm.site.slurm import Slurm
from gpufleet.slurm.site.status import Progress
from gpufleet.support.clock import wait_at_most

SUBMISSIONS_AT_ONCE = 8
DELETE_WAIT_SECONDS = 20
# While a delete waits to be confirmed, the queue is read this often.
HURRIED_POLL_SECONDS = 1
REMEMBERED_DELETES = 20_000
# After giving up on a submission, the queue is watched this long for its job.
LATE_JOB_SECONDS = 20 * DOUBT_SECONDS

_log = structlog.get_logger()


class StatusCache:
    """Keeps each pod's latest status, and knows which have changed since a caller last asked."""

    def __init__(self) -> None:
        self._run = secrets.token_hex(8)
        self._count = 0
        self._entries: dict[str, tuple[int, PodStatus]] = {}  # oldest change first
        self._changed = asyncio.Event()

    def get(self, uid: str) -> PodStatus | None:
        return self._entries[uid][1] if uid in self._entries else None

    def all(self) -> tuple[PodStatus, ...]:
        return tuple(status for _, status in self._entries.values())

    def put(self, status: PodStatus) -> None:
        if self.get(status.uid) != status:
            self.drop(status.uid)
            self._count += 1
            self._entries[status.uid] = self._count, status
            self._changed.set()
            self._changed = asyncio.Event()

    def drop(self, uid: str) -> None:
        self._entries.pop(uid, None)

    async def since(self, cursor: str) -> Changes:
        run, _, number = cursor.partition("-")
        if run != self._run or not number.isdecimal() or len(number) > 20:
            return Changes(f"{self._run}-{self._count}", complete=True, pods=_with_containers(self.all()))
        seen = int(number)
        if seen == self._count:
            await wait_at_most(CHANGES_WAIT_SECONDS, self._changed.wait())
        newer = takewhile(lambda entry: entry[0] > seen, reversed(self._entries.values()))
        return Changes(f"{self._run}-{self._count}", pods=_with_containers(status for _, status in newer))


def _with_containers(statuses: Iterable[PodStatus]) -> tuple[PodStatus, ...]:
    """Leaves out adopted jobs whose containers are unknown, so that the caller sends those pods and their names."""
    return tuple(status for status in statuses if status.containers)


class Jobs:
    def __init__(self, config: Config, slurm: Slurm) -> None:
        self.status_cache = StatusCache()
        self.poll_error = ""  # why the last poll failed
        self._config, self._slurm, self._root = config, slurm, config.root
        self._jobs: dict[str, Job] = {}
        self._submitting: dict[str, asyncio.Task[None]] = {}
        self._removing: dict[str, asyncio.Task[None]] = {}
        self._deleted: dict[str, None] = {}  # folders' names, oldest first
        self._in_poll: set[Job] = set()
        self._watch_until = 0.0
        self._polled = asyncio.Event()
        self._submitters = ThreadPoolExecutor(SUBMISSIONS_AT_ONCE)
        self._poller = ThreadPoolExecutor(1)

    def load(self) -> None:
        """Locks the data folder for this process, and adopts the jobs in it."""
        try:
            self._root.mkdir(mode=0o711 if self._config.has_other_users else 0o700, parents=True, exist_ok=True)
            self._lock = (self._root / ".lock").open("w")
            try:
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise FleetError(f"another gpufleet site is using {self._root}") from None
            except OSError as error:  # Lustre has locks only if it is mounted with them
                _log.warning("cannot lock the data folder; run only one site on it", error=error.strerror)
            for folder in (JobFolder(path) for path in self._root.iterdir() if "-" in path.name and path.is_dir()):
                if folder.path.name.startswith(TRASH):
                    with suppress(OSError):
                        folder.remove()
                elif job := adopt(folder):
                    self._jobs[job.record.uid] = job
                    self.status_cache.put(job.status())
            self._watch_for_late_jobs(self._jobs.values())
        except OSError as error:
            raise FleetError(f"cannot use DataRootFolder {self._root}: {error}") from None

    def get(self, uid: str) -> Job | None:
        return self._jobs.get(uid)

    async def create(self, submission: Submission) -> str:
        """Returns the job's id. Raises InputError if the pod is rejected, or FleetError if the caller should retry."""
        metadata = submission.pod.metadata
        uid, folder = metadata.uid, JobFolder(self._root / f"{metadata.namespace}-{metadata.uid}")
        if folder.path.name in self._deleted:
            raise InputError("the pod has been deleted")
        if uid not in self._jobs and uid not in self._submitting:
            plan = plan_job(submission, folder, self._config, trace_headers().get("traceparent", ""))
            self._submitting[uid] = asyncio.create_task(self._submit(folder, plan, submission.token_times))
        if task := self._submitting.get(uid):
            await asyncio.shield(task)
        job = self._jobs[uid]
        # interLink's virtual kubelet fails the pod at any error, and the job would then run unnoticed.
        if not job.job_id and not job.record.owner:
            await wait_at_most(2 * (DOUBT_SECONDS + self._config.poll_seconds), self._settled(job))
        if job.job_id:
            return job.job_id
        if job.outcome:
            raise InputError(job.outcome.message)
        raise FleetError("it is not yet known whether Slurm took the job; the site is looking for it")

    async def statuses(self, pods: Sequence[Pod]) -> list[PodStatus]:
        for pod in pods:
            job = self._jobs.get(pod.metadata.uid)
            if job and not job.record.name and pod.spec.containers:
                await self._name_adopted_job(job, pod)
        return [self._for_caller(status) for pod in pods if (status := self.status_cache.get(pod.metadata.uid))]

    def _for_caller(self, status: PodStatus) -> PodStatus:
        """Hides sidecars from interLink's virtual kubelet, which keeps a pod Pending while an init container runs."""
        job = self._jobs.get(status.uid)
        if not job or job.record.owner or not job.record.sidecars:
            return status
        steps = (container for container in status.init_containers if container.name not in job.record.sidecars)
        return replace(status, init_containers=tuple(steps))

    async def renew_tokens(self, renewal: Renewal) -> None:
        job = self._jobs.get(renewal.uid)
        if not job or job.record.namespace != renewal.namespace:
            raise InputError("the site has no job for this pod")
        try:
            await asyncio.to_thread(tokens.renew, job.folder, renewal)
        except OSError as error:
            raise FleetError(f"cannot write the job's tokens: {error.strerror}") from None
        # The next poll reports this.
        job.renew_tokens_at = renewal.times.renew_at

    async def delete(self, pod: Pod) -> None:
        """Returns once the job has left the queue and its folder is gone. After a timeout, the removal continues."""
        check_identity(pod.metadata)
        uid = pod.metadata.uid
        self._remember_deleted(f"{pod.metadata.namespace}-{uid}")
        if uid in self._jobs or uid in self._submitting:
            try:
                async with asyncio.timeout(DELETE_WAIT_SECONDS):
                    await asyncio.shield(self._removal(uid))
            except TimeoutError:
                raise FleetError(f"the job has not left Slurm's queue yet. {self.poll_error}".strip()) from None

    async def follow(self) -> None:
        while True:
            began = time.monotonic()
            for uid in [uid for uid, job in self._jobs.items() if job.deleting]:
                self._removal(uid)
            await self._poll()
            while (left := began + self._interval() - time.monotonic()) > 0:
                await asyncio.sleep(min(left, HURRIED_POLL_SECONDS))

    async def _settled(self, job: Job) -> None:
        while not job.job_id and not job.outcome:
            await self._polled.wait()

    def _watch_for_late_jobs(self, jobs: Iterable[Job]) -> None:
        if any(not job.job_id for job in jobs):
            self._watch_until = time.monotonic() + LATE_JOB_SECONDS

    def _interval(self) -> float:
        return min(self._config.poll_seconds, HURRIED_POLL_SECONDS if self._removing else float("inf"))

    async def _poll(self) -> None:
        live = [job for job in self._jobs.values() if not job.outcome]
        self._watch_for_late_jobs(live)
        if not live and time.monotonic() > self._watch_until:
            self.poll_error = ""
            return
        closed = {*self._deleted, *(job.folder.path.name for job in self._jobs.values())}
        closed -= {job.folder.path.name for job in live}
        self._in_poll = set(live)
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._poller, poll, self._slurm, live, closed)
        except FleetError as error:
            if self.poll_error != str(error):
                _log.warning("Slurm does not answer", error=str(error))
            self.poll_error = str(error)
            return
        finally:
            self._in_poll = set()
        self.poll_error = ""
        for status in found:
            self.status_cache.put(status)
        self._polled.set()
        self._polled = asyncio.Event()

    async def _submit(self, folder: JobFolder, plan: Plan, token_times: TokenTimes | None) -> None:
        uid = plan.record.uid
        try:
            with tracer.start_as_current_span("sbatch"):
                job = await asyncio.get_running_loop().run_in_executor(self._submitters, self._sbatch, folder, plan)
        finally:
            del self._submitting[uid]
        job.renew_tokens_at = token_times.renew_at if token_times else None
        self._jobs[uid] = job
        self.status_cache.put(job.status(None if job.outcome else Progress()))
        _log.info("submitted", pod=f"{plan.record.namespace}/{plan.record.name}", uid=uid, job=job.job_id or "in doubt")

    def _sbatch(self, folder: JobFolder, plan: Plan) -> Job:
        if folder.path.exists() and (job := adopt(folder)):  # made since this site started, by interLink's plugin
            return job
        try:
            folder.prepare(plan.record, plan.tree, plan.user)
            return Job(folder, plan.record, self._slurm.submit(folder, plan.flags))
        except FleetError:
            folder.remove()
            raise
        except OSError as error:
            if folder.intent.exists():
                return Job(folder, plan.record)
            with suppress(OSError):
                folder.remove()
            raise FleetError(f"cannot write the job's folder: {error}") from None

    def _remember_deleted(self, name: str) -> None:
        """Remembers a deleted pod, because its create may arrive later, or its job may still reach the queue."""
        self._deleted[name] = None
        if len(self._deleted) > REMEMBERED_DELETES:
            del self._deleted[next(iter(self._deleted))]

    def _removal(self, uid: str) -> asyncio.Task[None]:
        if uid not in self._removing:
            self._removing[uid] = asyncio.create_task(self._remove(uid))
            self._removing[uid].add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._removing[uid]

    async def _remove(self, uid: str) -> None:
        try:
            if submission := self._submitting.get(uid):
                await asyncio.wait([submission])
            if not (job := self._jobs.get(uid)):
                return
            self._remember_deleted(job.folder.path.name)
            await asyncio.to_thread(self._stop, job)
            while not job.outcome or job in self._in_poll:
                await self._polled.wait()
            await asyncio.to_thread(job.folder.remove)
            del self._jobs[uid]
            self.status_cache.drop(uid)
            _log.info("deleted", uid=uid, job=job.job_id)
        except OSError as error:
            raise FleetError(f"cannot remove the job's folder: {error}") from None
        finally:
            del self._removing[uid]

    def _stop(self, job: Job) -> None:
        """Makes the first attempt to cancel the job. Each poll tries again until the job is gone."""
        is_gentle = job.record.pre_stop_seconds and job.row and job.row.state == "RUNNING"
        if is_gentle:
            job.cancel_after = time.monotonic() + job.record.pre_stop_seconds + 5
        job.deleting = True
        with suppress(OSError):  # a full disk must not keep a job from being cancelled
            job.folder.mark_deleting()
        # An adopted id may be another job's by now, so it waits for the poll.
        if job.job_id and not job.outcome and (job.row or time.time() < job.submitted_at + DOUBT_SECONDS):
            with suppress(FleetError):
                self._slurm.cancel([job.job_id], *(("--batch", "--signal=USR1") if is_gentle else ()))

    async def _name_adopted_job(self, job: Job, pod: Pod) -> None:
        """Takes the names of the pod and its containers from a request, because interLink's folders lack them."""
        for container in pod.spec.all_containers:
            check_label(container.name, "the container name")
        record = job.record
        record.name = pod.name
        record.containers = pod.spec.container_names
        record.init_containers = pod.spec.init_container_names
        status = await asyncio.get_running_loop().run_in_executor(self._poller, job.status)
        if record.uid in self._jobs:
            self.status_cache.put(status)
