"""Test the choice of a proxy, and of the trusted certificates."""

import os
import ssl
import subprocess
from base64 import b64encode
from functools import partial

import httpx
import pytest
import trio

from support.provider_apis import (
    make_reply_handler,
    make_server_route,
    request_completion,
    serve_responses,
)
from travis.actors.providers import connection_options
from travis.actors.providers.types import CHAT
from travis.ui.demo.mock_model_server import serve_mock_model

PROXY_URL = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def clear_network_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_proxied"),
    [
        ("api.example.test", "fd00::/8, ::1", True),
        ("[fd00::5]:8000", "fd00::/8", False),
        ("[fd00::5]", "[fd00::5]", False),
        ("10.1.2.3:8000", "a.test,10.0.0.0/8", False),
        ("192.0.2.1", "10.0.0.0/8,fd00::/8", True),
        ("api.example.test:8000", ".example.test", False),
        ("api.example.test", "*.example.test", False),
        ("badexample.test", "example.test", True),
        ("api.example.test", "a.test, *", False),
        ("localhost:8000", "", False),
    ],
)
def test_no_proxy_has_names_and_ranges(monkeypatch, host, no_proxy, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", PROXY_URL.removeprefix("http://"))
    monkeypatch.setenv("NO_PROXY", no_proxy)
    proxy_url = connection_options.find_proxy_url(httpx.URL(f"https://{host}/v1"))
    assert proxy_url == (PROXY_URL if is_proxied else None)


async def test_password_in_base_url_is_sent_as_basic_authentication(server):
    requests = serve_responses(server, make_reply_handler(CHAT, "Done."))
    server.url = server.url.replace("://", "://user:p%40ss@")
    await request_completion(make_server_route(server, CHAT))
    assert requests[0].headers["authorization"] == f"Basic {b64encode(b'user:p@ss').decode()}"


async def relay_socks_connection(server_port, requested_addresses, client):
    """Serve a SOCKS 5 connection, and relay it to `server_port` whichever host it names."""

    async def copy_stream(source, destination):
        async for data in source:
            await destination.send_all(data)
        nursery.cancel_scope.cancel()

    await client.receive_some()
    await client.send_all(b"\x05\x00")
    requested_addresses.append((await client.receive_some())[5:-2])
    await client.send_all(b"\x05\x00\x00\x01" + bytes(6))
    upstream = await trio.open_tcp_stream("127.0.0.1", server_port)
    async with upstream, trio.open_nursery() as nursery:
        nursery.start_soon(copy_stream, client, upstream)
        nursery.start_soon(copy_stream, upstream, client)


@pytest.mark.parametrize("scheme", ["socks", "socks5h"])
async def test_request_passes_through_socks_proxy(server, monkeypatch, nursery, scheme):
    requested_addresses = []
    handler = partial(relay_socks_connection, server.server_address[1], requested_addresses)
    (listener,) = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{listener.socket.getsockname()[1]}")
    monkeypatch.setenv("NO_PROXY", "fd00::/8")
    server.url = "http://model.test/v1"
    reply = await request_completion(make_server_route(server, CHAT))
    assert (reply.error_message, requested_addresses) == (None, [b"model.test"])


@pytest.mark.parametrize("is_in_system_store", [True, False])
async def test_system_certificate_store_is_trusted(monkeypatch, tmp_path, is_in_system_store):
    certificate_path, key_path = tmp_path / "certificate.pem", tmp_path / "key.pem"
    await trio.run_process(
        [
            *("openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
            *("-out", certificate_path, "-keyout", key_path),
        ],
        stderr=subprocess.DEVNULL,
    )
    if is_in_system_store:  # OpenSSL's own lookup of the system's store
        load_store = partial(ssl.SSLContext.load_verify_locations, cafile=certificate_path)
        monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", lambda c: load_store(c))
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(certificate_path, key_path)
    connection_options._create_system_ssl_context.cache_clear()
    with serve_mock_model() as server:
        server.socket = server_context.wrap_socket(server.socket, server_side=True)
        server.url = server.url.replace("http:", "https:")
        reply = await request_completion(make_server_route(server, CHAT))
    assert ("CERTIFICATE_VERIFY_FAILED" not in (reply.error_message or "")) == is_in_system_store
    assert reply.failed != is_in_system_store
