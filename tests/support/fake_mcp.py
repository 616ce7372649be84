"""An MCP server over HTTP, with sessions, that does whatever a test tells it to, right or wrong."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeMCP(ThreadingHTTPServer):
    """`tools` are names or whole listings. A call is answered from `results`, or else with the tool's name."""

    def __init__(self, *tools, results=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.tools, self.results = list(tools), results or {}
        self.sessions, self.handshakes, self.calls = set(), 0, []
        self.refusal, self.forgotten_status = None, 404
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has gone away is no fault."""

    def answer(self, method, params):
        if method == "tools/list":
            listed = [{"name": each} if isinstance(each, str) else each for each in self.tools]
            return {"tools": [{"inputSchema": {"type": "object"}, **each} for each in listed]}
        self.calls.append((params["name"], params.get("arguments")))
        return self.results.get(params["name"], {"content": [{"type": "text", "text": params["name"]}]})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, session = self.server, self.headers["mcp-session-id"]
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.answering.wait()
        if server.refusal:
            return self.reply(server.refusal)
        if message["method"] == "initialize":
            server.handshakes += 1
            server.sessions.add(session := str(server.handshakes))
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "fake", "version": "1"}}
            result = {"protocolVersion": "2025-06-18", **about}
        elif session not in server.sessions:
            return self.reply(server.forgotten_status if session else 400)
        elif "id" not in message:
            return self.reply(202)
        else:
            result = server.answer(message["method"], message.get("params"))
        return self.reply(200, json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), session)

    def do_GET(self):
        self.reply(405)

    do_DELETE = do_GET

    def reply(self, status, body="", session=None):
        self.send_response(status)
        headers = {"content-type": "application/json", "mcp-session-id": session} if body else {}
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
