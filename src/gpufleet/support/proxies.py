"""Applies the standard proxy variables."""

import os

from gpufleet.support.tls import is_local_clear_text


def proxy_for(url: str) -> str | None:
    """Returns the proxy that HTTPS_PROXY, HTTP_PROXY and NO_PROXY choose for this URL."""
    # `requests` is slow to load, so it is asked only if a variable could apply.
    variables = (f"{url.partition(':')[0].lower()}_proxy", "all_proxy")
    if is_local_clear_text(url) or not any(name.lower() in variables and os.environ[name] for name in os.environ):
        return None
    from requests.utils import get_environ_proxies, select_proxy

    return select_proxy(url, get_environ_proxies(url))
