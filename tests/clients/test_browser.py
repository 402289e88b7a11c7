"""In headless Chromium, only a page from an allowed origin can stream an answer."""

import json
import os
import queue
import signal
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.clients.snippets import SNIPPETS

pytestmark = pytest.mark.clients

# The page runs the docs' snippet, and posts what came of it back to its own origin.
PAGE = f"""<!doctype html>
<script type="module">
const report = {{ logged: "", error: null }};
console.log = (text) => {{ report.logged += text; }};
try {{
{SNIPPETS["A web page"]}
}} catch (error) {{
  report.error = String(error);
}}
await fetch("/", {{ method: "POST", body: JSON.stringify(report) }});
</script>
"""


@contextmanager
def serve_page(port):
    """Serve the page, and give the queue in which its report arrives."""
    reports = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(PAGE.encode())

        def do_POST(self):
            report = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()
            reports.put(report)

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as site:
        threading.Thread(target=site.serve_forever).start()
        try:
            yield reports
        finally:
            site.shutdown()


def visit_page(port, profile_folder):
    """Open the page at this port of localhost, and return its report."""
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-first-run",
        "--no-sandbox",  # In its namespace this is root, as whom Chromium has no sandbox.
        f"--user-data-dir={profile_folder}",
        f"http://localhost:{port}/",
    ]
    with serve_page(port) as reports, subprocess.Popen(command, start_new_session=True) as browser:
        try:
            return reports.get(timeout=120)
        finally:
            os.killpg(browser.pid, signal.SIGKILL)


def test_a_page_from_the_allowed_origin_streams_an_answer(server, tmp_path):
    report = visit_page(3000, tmp_path)

    assert report["error"] is None
    *events, last_event = report["logged"].strip().split("\n\n")
    assert last_event == "data: [DONE]"
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    texts = [chunk["choices"][0]["delta"].get("content", "") for chunk in chunks]
    assert len(texts) > 1
    assert "Paris" in "".join(texts)
    server.assert_clean()


def test_a_page_from_another_origin_gets_nothing_and_generates_nothing(server, tmp_path):
    num_tokens_before = server.metrics()["vllm:prompt_tokens_total"]
    assert visit_page(3001, tmp_path) == {"logged": "", "error": "TypeError: Failed to fetch"}
    assert server.metrics()["vllm:prompt_tokens_total"] == num_tokens_before
