"""WorkloadRequest."""

from gpufleet.api.meta import Kind, Object
from gpufleet.api.names import API_VERSION


class WorkloadRequest(Object, kw_only=True):
    """One queued function, task or termination."""

    KIND = Kind(API_VERSION, "WorkloadRequest", "workloadrequests")
