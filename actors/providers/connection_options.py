"""Choose the proxy and the trusted certificates for a URL."""

import os
import ssl
from contextlib import suppress
from functools import cache
from typing import Any
lazy import ipaddress
lazy from urllib.request import getproxies

import httpx
lazy import certifi
lazy import truststore

from travis import __version__
from travis.actors.providers.errors import extract_error_message
from travis.actors.providers.types import ProviderError

COMMON_HEADERS: dict[str, str] = {
    "user-agent": f"Travis234/{__version__}",
    "accept-encoding": "identity",
}


def create_connection_pool(url: httpx.URL) -> httpx.AsyncHTTPTransport:
    try:
        return httpx.AsyncHTTPTransport(**get_connection_options(url))
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        error_message = (
            f"A proxy or certificate variable cannot be used: {extract_error_message(str(error))}."
        )
        raise ProviderError(error_message, retryable=False) from None


def create_http_client(url: httpx.URL) -> httpx.AsyncClient:
    """Return a client for JSON requests to the host of `url`."""
    headers = COMMON_HEADERS | {"accept": "application/json"}
    return httpx.AsyncClient(transport=create_connection_pool(url), headers=headers)


def get_connection_options(url: httpx.URL) -> dict[str, Any]:
    """Return the arguments for an httpx client that connects to `url`.

    httpx would ignore the system's certificates, and reject address ranges in NO_PROXY.
    """
    proxy_url = find_proxy_url(url)
    # Plain HTTP needs no certificate store, which takes 25 ms to load.
    needs_tls = url.scheme == "https" or proxy_url is not None
    ssl_context = _create_ssl_context() if needs_tls else None
    proxy = None
    if proxy_url:
        is_tls_proxy = proxy_url.startswith("https:")
        proxy = httpx.Proxy(proxy_url, ssl_context=ssl_context if is_tls_proxy else None)
    return {"verify": ssl_context, "proxy": proxy, "trust_env": False}


def find_proxy_url(url: httpx.URL) -> str | None:
    if url.host in ("localhost", "127.0.0.1", "::1", "0.0.0.0"):
        return None
    proxies = getproxies()
    proxy_url = proxies.get(url.scheme) or proxies.get("all")
    if not proxy_url or _is_proxy_exempt(url, proxies.get("no", "")):
        return None
    scheme, _, address = proxy_url.rpartition("://")
    # Desktop environments write socks:// for SOCKS 5.
    return f"{'socks5' if scheme == 'socks' else scheme or 'http'}://{address}"


def _is_proxy_exempt(url: httpx.URL, no_proxy: str) -> bool:
    entries = [entry.rpartition("://")[2] for entry in no_proxy.replace(",", " ").split()]
    for entry in entries:
        with suppress(ValueError):  # the host or the entry is a name
            network = ipaddress.ip_network(entry.replace("[", "").replace("]", ""), strict=False)
            if ipaddress.ip_address(url.host) in network:
                return True
    suffixes = tuple(f".{entry.lower().lstrip('*.')}" for entry in entries)
    return "*" in entries or any(
        f".{name}".endswith(suffixes) for name in (url.host, url.netloc.decode())
    )


def _create_ssl_context() -> ssl.SSLContext:
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return httpx.create_ssl_context()
    return _create_system_ssl_context()


@cache
def _create_system_ssl_context() -> ssl.SSLContext:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())  # a minimal container has no system store
    return context
