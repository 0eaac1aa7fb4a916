"""Applies the standard proxy variables."""

from urllib.request import getproxies

from gpufleet.support.tls import is_local_clear_text


def proxy_for(url: str) -> str | None:
    """Returns the proxy that HTTPS_PROXY, HTTP_PROXY and NO_PROXY choose for this URL."""
    if is_local_clear_text(url) or not getproxies():
        return None
    from requests.utils import get_environ_proxies, select_proxy

    return select_proxy(url, get_environ_proxies(url))
