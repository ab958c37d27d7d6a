"""Uses a sandbox of the pool "python" as an agent's program would, and then deletes everything."""
import json
import shlex
import subprocess

import requests
from k8s_agent_sandbox import SandboxClient
from k8s_agent_sandbox.models import SandboxInClusterConnectionConfig

HOLDER = """
import os, secrets, socket
variable = secrets.token_hex(16)
server = socket.create_server(("127.0.0.1", 9000))
if os.fork():
    os._exit(0)
while True:
    with server.accept()[0] as asker:
        asker.sendall(f"{os.getpid()} {variable}".encode())
"""
READ = "bash -c 'cat </dev/tcp/127.0.0.1/9000' && cat /work"
POLICY_LABEL = "agents.x-k8s.io/sandbox-template-ref-hash"


def kubectl(*args):
    return subprocess.run(["kubectl", *args], check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout


def pod(name):
    return json.loads(kubectl("get", "pod", name, "--output=json"))


def run(command):
    result = sandbox.commands.run(command)
    assert result.exit_code == 0, result
    return result.stdout


def set_mode(mode, condition):
    client.k8s_helper.custom_objects_api.patch_namespaced_custom_object(
        "agents.x-k8s.io", "v1beta1", "default", "sandboxes", name, {"spec": {"operatingMode": mode}})
    kubectl("wait", "--for=condition=" + condition, "--timeout=5m", "sandbox/" + name)


client = SandboxClient(connection_config=SandboxInClusterConnectionConfig())
sandbox = client.create_sandbox("python", claim_name="story")
name = sandbox.sandbox_id
run(f"echo ' and its work' >/work; python3 -c {shlex.quote(HOLDER)} >/dev/null 2>&1")
held = run(READ)
assert len(held.split()[1]) == 32, held

first_node = pod(name)["spec"]["nodeName"]
sandbox.close_connection()
set_mode("Suspended", "Suspended")
kubectl("cordon", first_node)
set_mode("Running", "Ready")
kubectl("uncordon", first_node)
assert pod(name)["spec"]["nodeName"] != first_node
sandbox = client.get_sandbox("story")
assert run(READ) == held

kubectl("torpor", "checkpoint", name, "good")
run(f"kill -9 {held.split()[0]}; rm /work /usr/bin/cat")
assert sandbox.commands.run(READ).exit_code != 0
kubectl("torpor", "rollback", name, "good")
assert run(READ) == held

kubectl("torpor", "fork", name, "fork", "--count=4", f"--labels={POLICY_LABEL}={pod(name)['metadata']['labels'][POLICY_LABEL]}")
forks = [f"fork-{n}" for n in range(1, 5)]
for fork in forks:
    command = f"{READ}; cat /etc/hostname; echo {fork} >/work"
    answer = requests.post(f"http://{pod(fork)['status']['podIP']}:8888/execute", json={"command": command}, timeout=120).json()
    assert answer["stdout"] == f"{held}{fork}\n", answer
assert run(READ) == held
assert sandbox.status()[0] == "SandboxReady", sandbox.status()

kubectl("delete", "pod", *forks)
kubectl("torpor", "rm", name, "good", "--yes")
sandbox.terminate()
kubectl("delete", "sandboxwarmpool/python")
