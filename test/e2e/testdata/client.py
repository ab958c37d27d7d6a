"""Reaches into a pod with the official Python client, and prints one line for each result.

Usage: client.py POD sessions|hang
"""

import hashlib
import sys

from kubernetes import client, config
from kubernetes.stream import portforward, stream

POD, MODE = sys.argv[1:]
config.load_kube_config()


def begin(call, protocol, **options):
    """Opens a session. The API server translates version 5 to SPDY, and passes version 4 on to the node."""
    api_client = client.ApiClient()
    if protocol == "v4":
        api_client.set_default_header("sec-websocket-protocol", "v4.channel.k8s.io")
    method = getattr(client.CoreV1Api(api_client), f"connect_get_namespaced_pod_{call}")
    session = stream(method, POD, "default", stdout=True, stderr=True, _preload_content=False, **options)
    assert session.subprotocol.startswith(protocol), session.subprotocol
    return session


def forward(ports):
    return portforward(client.CoreV1Api().connect_get_namespaced_pod_portforward, POD, "default", ports=ports)


def sessions(protocol):
    session = begin("exec", protocol, stdin=True, command=["sh", "-c", 'read word; echo "out $word"; echo err >&2; exit 3'])
    session.write_stdin("typed\n")
    session.run_forever()
    print(protocol, "exec:", session.read_stdout().strip(), session.read_stderr().strip(), session.returncode)

    session = begin("exec", protocol, stdin=True, tty=True, command=["sh", "-c", 'until [ "$(stty size)" = "31 99" ]; do sleep 1; done; stty size'])
    session.write_channel(4, '{"Width": 99, "Height": 31}')
    session.run_forever()
    print(protocol, "terminal:", session.read_stdout().strip(), session.returncode)

    session = begin("attach", protocol, stdin=True)
    session.write_stdin(f"python {protocol}\n")
    print(protocol, "attach:", session.readline_stdout())
    session.close()

    # This is how the client's own example copies a file.
    session = begin("exec", protocol, stdin=True, command=["sh", "-c", f"wc -c >/dev/shm/sent-{protocol}"])
    session.write_stdin("x" * 200_000)
    session.close()


def forwarding():
    tunnel = forward("81,82")
    page, echo = tunnel.socket(81), tunnel.socket(82)
    page.sendall(b"GET / HTTP/1.0\r\n\r\n")
    answer = b""
    while not answer.endswith(b"local\n"):
        part = page.recv(4096)
        assert part, f"the connection ended after {answer!r}"
        answer += part
    print("port-forward:", answer.split()[1].decode(), answer.split()[-1].decode())
    block = hashlib.shake_128().digest(50_000)
    echo.sendall(block)
    print("echo:", echo.makefile("rb").read(len(block)) == block)
    tunnel.close()

    tunnel = forward("83")
    tunnel.socket(83).recv(1)
    print("closed port:", "connection refused" in tunnel.error(83))


def hang():
    """Waits in a session of each protocol until something ends them."""
    waiting = [begin("exec", protocol, command=["hang"]) for protocol in ("v5", "v4")]
    for session in waiting:
        try:
            session.run_forever()
            outcome = "success" if session.returncode == 0 else "failure"
        except Exception:  # The client raises for any end that has no exit code.
            outcome = "failure"
        print(outcome)


if MODE == "hang":
    hang()
else:
    sessions("v5")
    sessions("v4")
    forwarding()
