// Reaches into a pod with the official JavaScript client, and prints one line for each result.
//
// Usage: client.cjs POD sessions|hang

const { once } = require("node:events");
const { PassThrough } = require("node:stream");
const { text } = require("node:stream/consumers");
const k8s = require("@kubernetes/client-node");

const [pod, mode] = process.argv.slice(2);
const config = new k8s.KubeConfig();
config.loadFromDefault();

// exec resolves to the session's status, which is undefined if none came.
async function exec(command, stdout, stderr, stdin) {
  let status;
  const socket = await new k8s.Exec(config).exec("default", pod, "main", command, stdout, stderr, stdin, false, (last) => (status = last));
  await once(socket, "close");
  return status;
}

// forward resolves to all that a port answers, and to what the node says of it.
async function forward(port, request) {
  const [input, output, problems] = [new PassThrough(), new PassThrough(), new PassThrough()];
  input.write(request);
  const socket = await new k8s.PortForward(config).portForward("default", pod, [port], output, problems, input);
  await once(socket, "close");
  return Promise.all([text(output.end()), text(problems.end())]);
}

async function sessions() {
  let [stdin, stdout, stderr] = [new PassThrough(), new PassThrough(), new PassThrough()];
  const status = await exec(["sh", "-c", 'echo "out $(cat)"; echo err >&2; exit 3'], stdout, stderr, stdin.end("typed"));
  console.log("exec:", (await text(stdout)).trim(), (await text(stderr)).trim(), status.details.causes[0].message);
  console.log("true:", (await exec(["true"], new PassThrough(), null, null)).status);

  [stdin, stdout] = [new PassThrough(), new PassThrough()];
  stdin.write("javascript\n");
  const socket = await new k8s.Attach(config).attach("default", pod, "main", stdout, null, stdin, false);
  console.log("attach:", String((await once(stdout, "data"))[0]).trim());
  socket.close();

  const words = (await forward(81, "GET / HTTP/1.0\r\n\r\n"))[0].trim().split(/\s+/);
  console.log("port-forward:", words[1], words.at(-1));
  console.log("closed port:", (await forward(83, "anyone?"))[1].includes("connection refused"));
}

// hang waits in a session until something ends it.
async function hang() {
  const status = await exec(["hang"], new PassThrough(), null, null);
  console.log(status?.status === "Success" ? "success" : "failure");
}

mode === "hang" ? hang() : sessions();
