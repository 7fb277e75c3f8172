"""The `web` tool, against a site and a provider on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.files.test_pdfs import pdf_of
from tests.support.cli import call, say, together
from tests.support.gateway import Gateway, error
from tests.support.network import Authority

HTML = {"content-type": "text/html"}
GUIDE = """<html><head><meta charset="windows-1252"><script>track()</script></head><body>
<nav><a href="/">Home</a></nav><form><header><h1>Café guide</h1></header>10<sup>6</sup>
<p role=tabpanel hidden>With yarn</p><p>See <a href="../api">the API</a>.
<pre><code class="language-sh">make  install</code></pre></form></body></html>"""


@pytest.fixture
def site(redea):
    """Serves the entries of `pages`: a status, headers and a body for each path."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.path)
            status, headers, body = server.pages.get(self.path, (404, HTML, b"<p>No such page"))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    authority = Authority(redea.root / "ca/ca.pem")
    redea.env["SSL_CERT_FILE"] = authority.file
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = authority.tls.wrap_socket(server.socket, server_side=True)
        server.pages, server.seen = {}, []
        server.url = f"https://localhost:{server.server_port}"
        server.allowed = ["--set", f'network.allow=["localhost:{server.server_port}"]']
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetching(site, *paths):
    return [together(*(call("web", url=site.url + path) for path in paths)), say("Done.")]


def texts_in_order(redea):
    return [one["text"] for one in sorted(redea.results(), key=lambda one: one["call"])]


def test_pages_come_as_readable_text(redea, site):
    site.pages |= {
        "/old": (301, {"location": "/docs/v2/guide"}, b""),
        "/docs/v2/guide": (200, HTML, GUIDE.encode("cp1252")),
        "/a.json": (200, {"content-type": "application/json"}, b'{"a": "<b>"}'),
        "/a.pdf": (200, {}, pdf_of(b"BT /F1 12 Tf 20 20 Td (In print) Tj ET")),
        "/a.zip": (200, {"content-type": "application/zip"}, bytes(range(256))),
    }
    redea.run(fetching(site, "/old", "/a.json", "/a.pdf", "/a.zip", "/none"), *site.allowed)
    page, data, printed, binary, missing = texts_in_order(redea)
    assert "# Café guide" in page and f"[the API]({site.url}/docs/api)" in page
    assert "```sh\nmake  install\n```" in page and "track()" not in page and "Home" not in page
    assert "10^6" in page and "With yarn" in page
    assert data.endswith('\n{"a": "<b>"}') and "In print" in printed
    assert "256 bytes of application/zip" in binary
    assert missing.startswith("The server answered 404") and missing.endswith("No such page")
    redea.assert_healthy()


def test_a_page_starts_at_its_content_and_is_decoded_as_a_browser_would(redea, site):
    page = b'<div>Menu</div><div role="main">\x93One\x94<h2 id="two">Two</h2></div>'
    site.pages["/"] = 200, {"content-type": "text/html; charset=iso-8859-1"}, page
    redea.run(fetching(site, "/", "/#two"), *site.allowed)
    whole, section = texts_in_order(redea)
    assert whole.endswith("]\n“One”\n\n## Two") and section.endswith("#two on.]\n## Two")


def test_every_redirect_is_judged(redea, site):
    site.pages |= {
        "/away": (302, {"location": f"https://127.0.0.1:{site.server_port}/private"}, b""),
        "/file": (302, {"location": "file:///etc/passwd"}, b""),
        "/loop": (302, {"location": "/loop"}, b""),
    }
    redea.run(fetching(site, "/away", "/file", "/loop"), *site.allowed)
    away, file, loop = texts_in_order(redea)
    assert f'"127.0.0.1:{site.server_port}"]' in away and "/private" not in site.seen
    assert "not an http or https address" in file and "more than 10 times" in loop
    assert [one["host"] for one in redea.events("connection") if not one["allowed"]] == [
        "127.0.0.1"
    ]


def test_nothing_is_fetched_unless_it_is_allowed(redea, site):
    redea.run(fetching(site, "/"))
    assert "network.allow" in redea.texts()[0] and site.seen == []


def test_large_and_hostile_pages_are_cut_or_refused(redea, site):
    site.pages |= {
        "/long": (200, HTML, b"<p>A line of it." * 50_000),
        "/bomb": (200, {"content-encoding": "gzip"}, gzip.compress(bytes(50 << 20), 1)),
        "/deep": (200, HTML, b"<div>" * 100_000 + b"Bottom"),
    }
    redea.run(fetching(site, "/long", "/bomb", "/deep"), *site.allowed)
    long, bomb, deep = texts_in_order(redea)
    assert len(long) < 40_000 and "recall" in long and "over 10 MB" in bomb
    assert "deeper nodes were skipped" in deep


ANSWERS = {
    "anthropic": {
        "content": [
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "x"}},
            {
                "type": "web_search_tool_result",
                "content": [
                    {"type": "web_search_result", "url": "https://a.example", "title": "A"}
                ],
            },
            {"type": "text", "text": "It is 2.1."},
        ],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 1000, "server_tool_use": {"web_search_requests": 2}},
    },
    "openai": {
        "output": [
            *({"type": "web_search_call", "action": {"type": x}} for x in ("search", "open_page")),
            {"type": "web_search_call", "action": {"type": "search"}},
            {
                "type": "message",
                "content": [
                    {
                        "text": "It is 2.1.",
                        "annotations": [{"url": "https://a.example", "title": "A"}],
                    }
                ],
            },
        ],
        "usage": {"input_tokens": 1000},
    },
}
SEARCH = [call("WebSearch", query="newest version"), say("Done.")]


def searching(redea, answer, *flags, api="anthropic"):
    def is_search(sent):
        return any("web_search" in tool.get("type", "") for tool in sent.body.get("tools", ()))

    gateway = Gateway(redea, SEARCH, lambda sent: answer if is_search(sent) else None, api)
    price = ["--set", "model.price={input=1,output=1}"]
    redea("run", *gateway.flags, *price, *flags, "--session", "s", "Our secret plan.")
    return [sent.body for sent in gateway.requests if is_search(sent)]


@pytest.mark.parametrize("api", ANSWERS)
def test_a_search_is_a_separate_priced_request(redea, api):
    (sent,) = searching(redea, (200, [json.dumps(ANSWERS[api]).encode()]), api=api)
    assert "newest version" in str(sent) and "secret plan" not in str(sent)
    assert sent["tools"][0].get("external_web_access", False) is False and len(sent["tools"]) == 1
    assert redea.texts()[0].endswith("It is 2.1.\n\nSources:\n- A https://a.example")
    assert redea.events("side_request")[0]["cost"] == pytest.approx(0.021)
    redea.assert_healthy()


@pytest.mark.parametrize(
    ("answer", "flags", "told"),
    [
        (error(400, "Web search is not enabled."), [], "Web search is not enabled"),
        ((200, [b'{"content": [{"type": "text", "text": "A guess"}]}']), [], "named no page"),
        (None, ["--set", "web.search=false"], "turned web.search off"),
    ],
)
def test_a_search_that_cannot_be_made_is_said_to_have_failed(redea, answer, flags, told):
    searching(redea, answer, *flags)
    assert redea.statuses() == ["error"] and told in redea.texts()[0]
    assert "A guess" not in redea.sent()
