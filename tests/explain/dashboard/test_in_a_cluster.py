"""The chart's dashboard: what it renders, and its pod on a real node behind the real oauth2-proxy."""

import base64
import hashlib
import json
import re
from pathlib import Path

import pytest
import yaml
from playwright.async_api import expect

from gpufleet.api.errors import InputError
from gpufleet.explain.dashboard.proxy import Proxy
from gpufleet_lab import programs
from gpufleet_lab.lab import LabOptions
from gpufleet_lab.processes import Child, wait_for
from gpufleet_lab.programs import conda
from gpufleet_lab.release import NAME, NAMESPACE
from gpufleet_lab.servers import listens
from tests.chart.test_chart import helm_template, rendered
from tests.explain.dashboard.browser import chromium, opened
from tests.explain.dashboard.scene import EXAMPLE_VALUES
from tests.support import CHART, eventually, free_port, kubectl, running_lab


@pytest.mark.cluster
def test_only_the_proxy_is_published_and_it_gets_no_token():
    assert "gpufleet-dashboard" not in json.dumps(rendered())
    secrets = "--set=dashboard.prometheus.url=https://metrics,dashboard.prometheus.tokenSecret=t"
    manifests = rendered(f"--values={EXAMPLE_VALUES}", secrets)
    own = {each["kind"]: each for each in manifests if each["metadata"]["name"] == "gpufleet-dashboard"}
    pod = own["Deployment"]["spec"]["template"]["spec"]
    dashboard, proxy = pod["containers"]
    assert own["Service"]["spec"]["ports"] == [{"name": "proxy", "port": 4180}]
    assert pod["automountServiceAccountToken"] is False and "volumeMounts" not in proxy
    assert proxy["securityContext"] == dashboard["securityContext"]
    assert "--prometheus-token-file=/etc/gpufleet-prometheus/token/token" in dashboard["args"]
    rules = [*own["ClusterRole"]["rules"], *own["Role"]["rules"]]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list", "watch"}
    private = ("*", "secrets", "configmaps", "workloadrequests")
    assert not [name for rule in rules for name in rule["resources"] if name in private or "/" in name]


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("proxy.image=", "needs dashboard.proxy"),
        ("proxy.ports[0].containerPort=8471", "a port of its own"),
        ("url=", "needs dashboard.url"),
        ("url=http://gpus.example.com", "dashboard.url must start with https://"),
        ("prometheus.tokenSecret=t", "dashboard.prometheus.url must start with https://"),
    ],
)
def test_the_chart_refuses_a_dashboard_that_would_be_exposed(setting, message):
    done = helm_template("--set=image.repository=r", f"--values={EXAMPLE_VALUES}", f"--set=dashboard.{setting}")
    assert done.returncode and message in done.stderr


def test_the_proxy_s_address_is_checked():
    assert Proxy.parse("https://GPUs.example.com:8443/a/b")[1:] == ("gpus.example.com", "/a/b")
    assert Proxy.parse("https://[::1]/")[1:] == ("[::1]", "")
    for bad in ("gpus.example.com", "https://a:b@c", "https://a/{name}", "https://a/../b", "https://a//b", "http://a"):
        with pytest.raises(InputError, match="--behind-proxy"):
            Proxy.parse(bad)


@pytest.fixture
def lab():
    with running_lab(LabOptions(nodes=1, simulated=False)) as lab:
        yield lab


def install_behind_oauth2_proxy(lab, port, directory):
    """Installs the example. A password file takes the place of the identity provider, which is never asked."""
    program = conda.environment("oauth2-proxy", ["oauth2-proxy"], ["oauth2-proxy"]) / "bin/oauth2-proxy"
    users = f"viewer:{{SHA}}{base64.b64encode(hashlib.sha1(b'secret').digest()).decode()}\n"
    # The program needs no library, but it does need the loader, which busybox lacks.
    loader = Path(re.search(rb"/lib\w*/ld-linux[-.\w]+", binary := program.read_bytes())[0].decode())
    lab.push_image("oauth2-proxy", {"/oauth2-proxy": binary, str(loader): loader.read_bytes(), "/users": users})
    secret = {"CLIENT_ID": "none", "CLIENT_SECRET": "none", "COOKIE_SECRET": "0123456789abcdef"}
    literals = (f"--from-literal=OAUTH2_PROXY_{key}={value}" for key, value in secret.items())
    kubectl(lab.kubeconfig, "-n", NAMESPACE, "create", "secret", "generic", "gpufleet-dashboard-proxy", *literals)

    values, origin, unused = (
        yaml.safe_load(EXAMPLE_VALUES.read_text()),
        f"http://127.0.0.1:{port}",
        "http://127.0.0.1:1",
    )
    values["dashboard"] |= {"url": f"{origin}/fleet", "prometheus": {}}
    proxy = values["dashboard"]["proxy"]
    proxy |= {"image": "oauth2-proxy", "command": ["/oauth2-proxy"]}
    proxy["args"] += [f"--{name}-url={unused}" for name in ("oidc-issuer", "oidc-jwks", "login", "redeem")]
    proxy["args"] += ["--skip-oidc-discovery", "--htpasswd-file=/users", "--htpasswd-user-group=gpu-team"]
    proxy["args"] += ["--proxy-prefix=/fleet/oauth2", f"--redirect-url={origin}/fleet/oauth2/callback"]
    proxy["args"] += ["--cookie-secure=false"]
    (directory / "values.json").write_text(json.dumps(values))
    helm = [programs.path("helm"), "upgrade", NAME, CHART, f"--namespace={NAMESPACE}", "--reset-then-reuse-values"]
    lab.run([*helm, f"--values={directory}/values.json"], check=True)
    kubectl(lab.kubeconfig, "-n", NAMESPACE, "rollout", "status", "deployment/gpufleet-dashboard", "--timeout=180s")


@pytest.mark.thorough
async def test_a_team_shares_a_link_and_nobody_gets_past_the_proxy(lab, tmp_path):
    port = free_port()
    install_behind_oauth2_proxy(lab, port, tmp_path)

    def address(kind, field):
        selector = "--selector=app.kubernetes.io/component=dashboard"
        return kubectl(lab.kubeconfig, "-n", NAMESPACE, "get", kind, selector, f"-o=jsonpath={{..{field}}}").stdout

    def fetched(url):
        # Debian's busybox crashes on wget's own flag for a timeout.
        done = kubectl(lab.kubeconfig, "exec", "neighbour", "--", "timeout", "5", "wget", "-qO-", url, check=False)
        return done.stdout + done.stderr

    pod, service = address("pods", "podIP"), address("services", "clusterIP")
    kubectl(lab.kubeconfig, "run", "neighbour", "--image=busybox", "--command", "--", "sleep", "600")
    kubectl(lab.kubeconfig, "wait", "--for=condition=Ready", "pod/neighbour", "--timeout=60s")
    assert fetched(f"http://{pod}:8472/healthz") == "ok\n"
    assert "Connection refused" in fetched(f"http://{pod}:8471/api/why")
    assert "404 Not Found" in fetched(f"http://{pod}:8472/api/why")
    await eventually(lambda: "403 Forbidden" in fetched(f"http://{service}:4180/fleet/api/why"))

    forward = ["-n", NAMESPACE, "port-forward", "service/gpufleet-dashboard", f"{port}:4180"]
    forward.append(f"--cache-dir={tmp_path}/cache")
    tunnel = Child([programs.path("kubectl"), f"--kubeconfig={lab.kubeconfig}", *forward], tmp_path / "tunnel.log")
    try:
        wait_for("the tunnel", lambda: listens(port), needs=[tunnel])
        link = f"http://127.0.0.1:{port}/fleet?why=node/n1"
        async with chromium(tmp_path) as browser, opened(browser, link) as page:
            await page.locator("[name=username]").fill("viewer")
            await page.locator("[name=password]").fill("secret")
            await page.locator("[name=password]").press("Enter")
            await expect(page.locator("#connection")).to_have_text("Live")
            await expect(page.locator("#cluster b")).to_have_text("prod-eu")
            await expect(page.locator("#gpus h3")).to_have_text("GPUs of n1")
            lab.machine("n1").fault(1, "xid")
            await expect(page.locator("[data-part=fenced] b")).to_have_text("1")
            await expect(page.locator("#answer")).to_contain_text("xid 119")
            await expect(page.locator("#answer")).not_to_contain_text("Could not be read")
            await page.context.clear_cookies()
            await expect(page.locator("#answer")).to_contain_text("access is refused")
    finally:
        tunnel.stop()
