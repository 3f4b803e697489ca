// An editor on the official TypeScript SDK. A test drives it with a line of JSON for each call.
// Usage: node editor.mjs NODE_MODULES COMMAND [ARG...]
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { Readable, Writable } from "node:stream";

const [modules, command, ...args] = process.argv.slice(2);
const acp = await import(`${modules}/@agentclientprotocol/sdk/dist/v1/unstable/acp.js`);
const tell = (event) => process.stdout.write(JSON.stringify(event) + "\n");
const agent = spawn(command, args, { stdio: ["pipe", "pipe", "inherit"] });
const questions = [];

// The SDK passes over lines that are no messages, so they are watched apart.
const [wire, copy] = Readable.toWeb(agent.stdout).tee();
createInterface({ input: Readable.fromWeb(copy) }).on("line", (line) => {
  if (!line.startsWith('{"jsonrpc"')) tell({ stray: line });
});
console.error = (...complaint) => tell({ stray: complaint });
agent.on("close", (status) => process.stdout.write("", () => process.exit(status ?? 1)));

const connection = acp
  .client({ name: "test editor" })
  .onNotification("session/update", ({ params }) => void tell(params))
  .onRequest(
    "session/request_permission",
    ({ params }) => new Promise((answer) => tell({ ...params, question: questions.push(answer) })),
  )
  .connect(acp.ndJsonStream(Writable.toWeb(agent.stdin), wire));

for await (const line of createInterface({ input: process.stdin })) {
  const { id, method, params, question, outcome } = JSON.parse(line);
  if (question) questions[question - 1]({ outcome });
  else if (!id) connection.agent.notify(method, params);
  else
    connection.agent.request(method, params).then(
      // Updates that came before the reply are still on their way to the handler.
      (result) => setImmediate(tell, { id, result }),
      (error) => setImmediate(tell, { id, error: error.message }),
    );
}
agent.stdin.end();
