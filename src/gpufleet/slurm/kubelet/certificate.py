"""Provides the kubelet's serving certificate: from files, signed by the cluster through a CSR, or self-signed."""

import asyncio
import itertools
import ssl
from collections.abc import Callable
from datetime import UTC, datetime
from ipaddress import ip_address

import structlog
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID
from msgspec import field

from gpufleet.api.errors import FleetError, InputError
from gpufleet.api.meta import Condition, Kind, Model, Object, condition
from gpufleet.kube.client import Client, path_of
from gpufleet.kube.types import manifests
from gpufleet.slurm.kubelet.config import Settings
from gpufleet.support.backoff import backoff_seconds
from gpufleet.support.certificates import new_server_certificate
from gpufleet.support.tls import ReloadingContext, load_identity_from_memory

CONDITION = "KubeletCertificateReady"
DEFAULT_SIGNER = "kubernetes.io/kubelet-serving"
RELOAD_SECONDS = 60
RETRY_SECONDS = 60
RENEW_AFTER = 0.8  # of the certificate's lifetime

_log = structlog.get_logger()


class SigningRequestStatus(Model):
    certificate: bytes = b""
    conditions: tuple[Condition, ...] = ()


class SigningRequest(Object, kw_only=True):
    KIND = Kind("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests")
    status: SigningRequestStatus = field(default_factory=SigningRequestStatus)


class Certificate:
    """Keeps a current certificate in `tls`. A self-signed one is served until the cluster has signed one."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.minimum_version = ssl.TLSVersion.TLSv1_2
        self.on_change: Callable[[], None] = lambda: None
        self._client = client
        self._settings = settings
        self._subject = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, "system:nodes"),
                x509.NameAttribute(NameOID.COMMON_NAME, f"system:node:{settings.node}"),
            ]
        )
        self._hosts = x509.SubjectAlternativeName([x509.IPAddress(ip_address(settings.address))])
        self._signed_until = datetime.now(UTC)
        self._given = None
        if (config := settings.config).kubelet_cert_file:
            self._given = ReloadingContext.of_identity(self.tls, config.kubelet_cert_file, config.kubelet_key_file)
            self.condition = condition(CONDITION, True, "Given")
        else:
            load_identity_from_memory(self.tls, *new_server_certificate([settings.address]))
            self.condition = condition(
                CONDITION, config.disable_csr, "SelfSigned" if config.disable_csr else "Requesting"
            )

    async def run(self) -> None:
        if self._given:
            await self._given.follow(RELOAD_SECONDS)
        while not self._settings.config.disable_csr:
            try:
                await self._obtain()
                # If this machine's clock is ahead, a new certificate may seem to have expired already.
                life = (self._signed_until - datetime.now(UTC)).total_seconds()
                await asyncio.sleep(max(life * RENEW_AFTER, RETRY_SECONDS))
            except FleetError as error:
                _log.warning("cannot get a serving certificate", error=str(error))
                self._report("CSRFailed", str(error))
                await asyncio.sleep(RETRY_SECONDS)

    def _report(self, reason: str, message: str = "") -> None:
        self.condition = condition(CONDITION, datetime.now(UTC) < self._signed_until, reason, message)
        self.on_change()

    async def _obtain(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = await self._request(key)
        polls = itertools.count(1)
        while not (request := await self._client.get(SigningRequest, name)) or not request.status.certificate:
            if not request:
                name = await self._request(key)  # the cluster deletes a CSR that has waited for a day
                continue
            verdicts = {verdict.type: verdict.message for verdict in request.status.conditions}
            if refusal := verdicts.keys() & {"Denied", "Failed"}:
                verdict = refusal.pop()
                self._report(f"CSR{verdict}", f"CSR {name}: {verdicts[verdict]}; delete it to ask again")
            elif "Approved" in verdicts:
                self._report("CSRNotSigned", f"CSR {name} is approved, and waits for its signer")
            else:
                self._report("CSRNotApproved", f"logs may fail until you run: kubectl certificate approve {name}")
            await asyncio.sleep(backoff_seconds(next(polls), ceiling=5, first=0.3))
        try:
            self._signed_until = x509.load_pem_x509_certificate(request.status.certificate).not_valid_after_utc
            self._load(request.status.certificate, key)
        except (ValueError, InputError) as error:
            raise FleetError(f"the certificate of CSR {name} cannot be used: {error}") from None
        self._report("Signed")

    async def _request(self, key: ec.EllipticCurvePrivateKey) -> str:
        draft = x509.CertificateSigningRequestBuilder(self._subject).add_extension(self._hosts, critical=False)
        spec: manifests.CertificateSigningRequestSpec = {
            "request": draft.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM),
            "signerName": self._settings.config.signer or DEFAULT_SIGNER,
            "usages": ["digital signature", "server auth"],
        }
        metadata = manifests.ObjectMeta(generateName=f"gpufleet-{self._settings.node}-")
        request = await self._client.create(SigningRequest, {"metadata": metadata, "spec": spec})
        if self._settings.approve_certificate:
            approval = {
                "metadata": {"resourceVersion": request.metadata.resource_version},
                "status": {"conditions": [condition("Approved", True, "ApprovedByItself")]},
            }
            path = path_of(request.KIND, "", request.name, "approval")
            await self._client.request("PATCH", path, body=approval, content_type="application/merge-patch+json")
        return request.name

    def _load(self, certificate: bytes, key: ec.EllipticCurvePrivateKey) -> None:
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        load_identity_from_memory(self.tls, certificate, secret)
