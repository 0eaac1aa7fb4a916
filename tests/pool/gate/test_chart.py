import pytest

from tests.chart.test_chart import helm_template, rendered

pytestmark = pytest.mark.cluster


def values(tmp_path, gate):
    (tmp_path / "values.yaml").write_text(f"pool: {{registry: 'https://hub.example', gate: {gate}}}")
    return f"--values={tmp_path / 'values.yaml'}"


def test_numbers_reach_the_gate_as_they_were_written_or_are_refused(tmp_path):
    manifests = rendered(values(tmp_path, "{minDriverVersion: 580, server: {env: {A: 1000000, B: x y, C: true}}}"))
    [gate] = [each for each in manifests if (each["kind"], each["metadata"]["name"]) == ("DaemonSet", "gpufleet-gate")]
    arguments = set(gate["spec"]["template"]["spec"]["containers"][0]["args"])
    assert {f"--server-env={each}" for each in ("A=1000000", "B=x y", "C=true")} <= arguments
    assert "--min-driver-version=580" in arguments
    done = helm_template("--set=image.repository=image", values(tmp_path, "{minDriverVersion: 580.100}"))
    assert "minDriverVersion in quotes" in done.stderr
