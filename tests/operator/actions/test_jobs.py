import os
import signal
import subprocess
from datetime import timedelta

import msgspec
import pytest

from gpufleet.api.errors import InputError
from gpufleet.api.recoveryplan import Remedy
from gpufleet.kube.types.pod import Pod
from gpufleet.kube.types.workloads import Job
from gpufleet.operator.actions.jobs import action_job, action_pod, progress, result_of, set_lifetime
from gpufleet.operator.actions.settings import OperatorSettings
from gpufleet.vendors.common.host_session import MAX_LOG_BYTES, log_tail
from gpufleet.vendors.common.repair_actions import RESULT_FILE, Target, act_program, find_action
from tests.operator.repair.builders import INTEL_TOOLS, NOW, PCI, intel_program, plan, repair

SETTINGS = OperatorSettings("gpufleet-system", "gpufleet:test", ("registry",), "/lab/host")


def job_for(program):
    made = action_job("j", "ns", {}, action_pod("n1", program, SETTINGS))
    set_lifetime(made, repair(), 9)
    return made


def test_a_job_is_pinned_tolerant_tokenless_and_never_retried():
    spec = job_for(act_program("reboot", "boot-1"))["spec"]
    pod = spec["template"]["spec"]
    assert (spec["backoffLimit"], spec["activeDeadlineSeconds"], pod["restartPolicy"]) == (0, 9, "Never")
    assert (pod["nodeName"], pod["tolerations"]) == ("n1", [{"operator": "Exists"}])
    assert pod["automountServiceAccountToken"] is False
    assert (pod["volumes"][0]["hostPath"]["path"], pod["imagePullSecrets"]) == ("/lab/host", [{"name": "registry"}])


def test_a_vendors_image_gets_only_sys_and_a_sidecar_stops_the_hosts_units():
    alone = action_pod("n1", intel_program("sbr"), SETTINGS)
    assert (alone["hostPID"], alone["imagePullSecrets"], alone["initContainers"]) == (False, [], [])
    pod = action_pod("n1", intel_program("reflash"), SETTINGS, ["xpum.service"], "boot-1")
    (main,), (copy, sidecar) = pod["containers"], pod["initContainers"]
    assert [mount["mountPath"] for mount in main["volumeMounts"]] == ["/sys", "/update"]
    assert (copy["image"], copy["command"][-2:]) == ("firmware", ["/fwupdate/gpu.bin", "/update"])
    assert (sidecar["image"], sidecar["args"][-1]) == ("gpufleet:test", "--host-unit=xpum.service")


@pytest.mark.parametrize(
    ("action", "arguments"),
    [
        (Remedy.SBR, f"config -d {PCI} --reset"),
        (Remedy.SLOT, f"config -d {PCI} --coldreset --force-reset-gpus"),
        (Remedy.AMC, f"amc --gpureset -d {PCI} -y"),
    ],
)
def test_intel_resets_take_the_address_as_an_argument(action, arguments):
    program = intel_program(action)
    assert program.args == [action, PCI, "xpu-smi", *arguments.split()]
    assert PCI not in " ".join(program.command)


@pytest.mark.parametrize("file", ["-f", "../a", "$(A)"])
def test_a_malformed_file_name_reaches_no_command(file):
    spec = plan(**INTEL_TOOLS).spec
    spec.firmware.file = file
    with pytest.raises(InputError):
        find_action("reflash", "intel").program(Target(PCI, "boot-1", spec))


def test_a_flash_outlives_sigterm_and_leaves_its_log(tmp_path):
    tool, result, started = tmp_path / "xpu-smi", tmp_path / "result", tmp_path / "started"
    os.mkfifo(started)
    version = '[ "$1" = -v ] && exec echo "Version: 2.0.0"'
    tool.write_text(f'#!/bin/sh\n{version}\necho > {started}\nread -r go\necho "flashed $*"\nexit 3\n')
    tool.chmod(0o755)
    program = intel_program("reflash")
    command = [each.replace(RESULT_FILE, str(result)) for each in program.command + program.args]
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True) as flash:
        started.read_text()
        os.killpg(flash.pid, signal.SIGTERM)
        flash.communicate(b"go\n")
    assert flash.returncode == 3
    assert result.read_text() == f"flashed updatefw -d {PCI} -t FDO -f /update/gpu.bin -y --force\n"


def job(**status):
    spec = {"activeDeadlineSeconds": 300}
    return msgspec.convert({"metadata": {"creationTimestamp": NOW}, "spec": spec, "status": status}, Job)


def pod(**status):
    return msgspec.convert({"metadata": {}, "status": status}, Pod)


def test_a_job_past_its_deadline_has_no_result_while_its_pod_may_still_work():
    failed = job(conditions=[{"type": "Failed", "status": "True", "message": "deadline"}])
    assert result_of(failed, [pod(phase="Running")], NOW + timedelta(seconds=389)) is None
    assert "no result in time" in result_of(failed, [pod(phase="Running")], NOW + timedelta(seconds=390)).summary
    assert result_of(failed, [], NOW).summary == "deadline"


def test_a_flash_is_given_up_only_if_it_was_cancelled_and_never_began():
    made = job_for(intel_program("reflash"))
    assert "activeDeadlineSeconds" not in made["spec"]
    assert (made["spec"]["suspend"], made["spec"]["podReplacementPolicy"]) == (True, "Failed")
    flash, late = job(), NOW + timedelta(days=2)
    flash.metadata.annotations = made["metadata"]["annotations"]
    assert result_of(flash, [pod(phase="Running")], late) is None
    assert "no result in time" in result_of(flash, [pod(phase="Pending")], late).summary
    flash.spec.active_deadline_seconds = 0
    assert result_of(flash, [pod(phase="Pending")], late) is None


def test_a_failed_copy_of_the_firmware_is_the_result():
    ended = {"state": {"terminated": {"exitCode": 1, "message": "cp: no such file"}}}
    result = result_of(job(), [pod(phase="Failed", initContainerStatuses=[ended])], NOW)
    assert (result.succeeded, result.log) == (False, "cp: no such file")


def test_a_sidecar_that_is_killed_does_not_hide_the_actions_result():
    killed, ended = ({"state": {"terminated": {"exitCode": code}}} for code in (137, 0))
    done = pod(phase="Succeeded", initContainerStatuses=[killed], containerStatuses=[ended | {"name": "action"}])
    assert result_of(job(), [done], NOW).exit_code == 0


def test_progress_names_an_image_that_cannot_be_pulled():
    waiting = {"state": {"waiting": {"reason": "ErrImagePull", "message": "not found"}}}
    assert progress([pod(phase="Pending", containerStatuses=[waiting])]) == "ErrImagePull not found"


def test_logs_keep_their_end_and_whole_characters():
    kept = log_tail("é" * 5000 + "end")
    assert kept.endswith("éend") and len(kept.encode()) == MAX_LOG_BYTES - 1
