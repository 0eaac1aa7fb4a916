"""Recognizes the cases that Kubernetes tells apart only in a message's words. Use a reason wherever it gives one."""


def waits_for_a_volume(scheduler_message: str) -> bool:
    """The reason is `Unschedulable` whatever a pod lacks."""
    return "volume" in scheduler_message.lower()


def cache_timed_out(waiting_message: str) -> bool:
    """The kubelet's reason is the same for a slow API server, which it tries again, as for a missing Secret."""
    return "timed out waiting" in waiting_message


def rejected_by_kubelet(pod_message: str) -> bool:
    """Each of the kubelet's admission checks has its own reasons, but all their messages start alike."""
    return pod_message.startswith("Pod was rejected")


def violates_pod_security(refusal: str) -> bool:
    """The API server gives this the same status and reason as any other 403."""
    return "violates PodSecurity" in refusal


def waits_for_an_earlier_claim(prepare_error: str) -> bool:
    """These are the words of gpufleet's DRA driver, but the kubelet passes a driver's refusal on only as text."""
    return "is still prepared for claim" in prepare_error
