import os
from collections.abc import Callable

from markupsafe import escape
from waitress import serve


def greet(request: dict[str, str], start_response: Callable[..., object]) -> list[bytes]:
    name = request["PATH_INFO"].strip("/") or "world"
    start_response("200 OK", [("Content-Type", "text/html; charset=utf-8")])
    return [f"<p>Hello, {escape(name)}, from user {os.getuid()}.</p>\n".encode()]


def main() -> None:
    serve(greet, listen=os.environ.get("LISTEN", "0.0.0.0:8080"))
