"""When this machine keeps a request from its endpoint, the error names the cause."""

import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from shutil import which

import pytest

from turnkeep import ProviderError
from turnkeep.core.transport.connections import proxy_for
from turnkeep.testing import Raw, Script

FAR = "http://far.invalid"


def failure(session):
    events = []
    with pytest.raises(ProviderError) as caught:
        events.extend(session.stream("Hi"))
    return caught.value, [each for each in events if getattr(each, "kind", "") == "retry"]


@pytest.fixture
def private(tmp_path):
    """The URL of a server that answers 501 under a certificate of its own, and that file."""
    if not which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_private_authority_fails_at_once_and_works_once_named(make_agent, private, monkeypatch):
    url, certificate = private

    error, retries = failure(make_agent(base_url=url).session())
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    trusted, _ = failure(make_agent(base_url=url, max_retries=0, api_key="other").session())

    assert "SSL_CERT_FILE" in str(error) and not retries
    assert trusted.status == 501


@pytest.mark.parametrize(
    ("variable", "name"),
    [("SSL_CERT_FILE", "absent"), ("SSL_CERT_FILE", "junk"), ("SSL_CERT_DIR", "absent")],
)
def test_unusable_authority_is_named(endpoint, make_session, monkeypatch, tmp_path, variable, name):
    (tmp_path / "junk").write_text("No certificate")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / name))

    error, retries = failure(make_session(base_url=endpoint.url.replace("http", "https")))

    assert f"{variable} names {tmp_path / name}" in str(error) and not retries


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks4"])
def test_socks_proxy_is_named_without_its_password(endpoint, make_agent, monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", endpoint.url.replace("http://", f"{scheme}://me:hunter2@"))
    endpoint.reply("Loopback needs none")

    error, retries = failure(make_agent(base_url=FAR).session())

    assert f"ALL_PROXY names a {scheme} proxy" in str(error) and not retries
    assert "hunter2" not in str(error)
    assert make_agent().session().send("Hi").text


def test_http_proxy_gets_its_password_and_no_cookie_is_kept(endpoint, make_session, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", endpoint.url.replace("http", "socks5"))
    monkeypatch.setenv("HTTP_PROXY", endpoint.url.replace("://", "://me:pw@"))
    answer = Raw(Script(["Fine"]).message("m"), headers={"set-cookie": "tenant=first"})
    endpoint.routes = {f"{FAR}/": lambda _: answer}
    session = make_session(base_url=FAR)

    assert [session.send("Hi").text for _ in range(2)] == ["Fine"] * 2

    sent = [request.headers for request in endpoint.other_requests]
    assert {(h.get("cookie"), h["proxy-authorization"]) for h in sent} == {(None, "Basic bWU6cHc=")}


@pytest.mark.parametrize(
    ("exempt", "url", "is_direct"),
    [
        (".invalid", FAR, True),
        ("*", FAR, True),
        ("near.invalid", FAR, False),
        ("a, 192.0.2.0/24", "http://192.0.2.7:80", True),
        ("192.0.2.0/30", "http://192.0.2.7", False),
    ],
)
def test_no_proxy_takes_names_and_networks(monkeypatch, exempt, url, is_direct):
    monkeypatch.setenv("HTTP_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", exempt)

    assert proxy_for(url) == (None if is_direct else "http://proxy.invalid:3128")


def test_too_many_open_files_is_not_blamed_on_the_endpoint(endpoint):
    closing = {"anthropic": {"reuse_connections": False}}
    settings = endpoint.config | {"profiles": closing, "max_retries": 0}
    program = f"""
import resource, turnkeep
session = turnkeep.Agent(**{settings}).session()
session.send("Hi")
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
try:
    session.send("Hi")
except turnkeep.ProviderError as error:
    print(error)
"""
    endpoint.reply("Fine")

    said = subprocess.check_output([sys.executable, "-c", program], text=True)

    assert "ulimit -n" in said and "is up" not in said
