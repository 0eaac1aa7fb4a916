"""Which action comes next."""

from collections import Counter

from gpufleet.api.recoveryplan import DEFAULT_LADDER, GPURecoveryPlan, Need, Remedy
from gpufleet.api.repair import GPURepair


def next_rung(repair: GPURepair, plan: GPURecoveryPlan, need: Need) -> Remedy | None:
    """The first rung that could cure `need` and has attempts left. None means that only a person can help."""
    used = _rungs_used(repair)
    for rung in plan.spec.ladder or DEFAULT_LADDER:
        usable = rung.action.suits(repair.spec.vendor) and not plan.lacks_for(rung.action)
        if usable and _may_cure(rung.action, need) and used[rung.action] < rung.attempts:
            return rung.action
    return None


def why_exhausted(repair: GPURepair, plan: GPURecoveryPlan, need: Need) -> str:
    if need is Need.REPLACE:
        return "no action cures that"
    used = _rungs_used(repair)
    if used:
        tried = ", ".join(f"{action} x{count}" for action, count in used.items())
        return f"plan {plan.name} has no attempt left after {tried}"
    if need is Need.REFLASH and (field := plan.lacks_for(Remedy.REFLASH)):
        return f"that needs a reflash, and plan {plan.name} has no {field}"
    return f"that needs a {need}, and plan {plan.name} has no such rung for this GPU"


def _rungs_used(repair: GPURepair) -> Counter[Remedy]:
    return Counter([*repair.spec.earlier_attempts, *(each.rung for each in repair.status.made)])


def _may_cure(action: Remedy, need: Need) -> bool:
    if need is Need.RESET:
        return action is not Remedy.REFLASH
    return action.value == need.value
