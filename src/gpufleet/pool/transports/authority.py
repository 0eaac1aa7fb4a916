"""What pods and guests may have of the private CA's file."""

import re

_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED |X509 )?CERTIFICATE)-----[A-Za-z0-9+/=\s]+-----END \1-----")


def certificates_in(pem: bytes) -> bytes:
    """Some tools export a CA with its key, and TLS libraries accept such a file without a word."""
    return b"".join(found[0] + b"\n" for found in _CERTIFICATE.finditer(pem))
