"""Serves the one route with which agent-sandbox's client runs a command."""
import json
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ran = subprocess.run(asked["command"], shell=True, capture_output=True, text=True)
        answer = json.dumps({"stdout": ran.stdout, "stderr": ran.stderr, "exit_code": ran.returncode}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)


HTTPServer(("", 8888), Handler).serve_forever()
