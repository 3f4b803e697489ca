// A server on the official TypeScript SDK that lists whatever it is told to, however malformed.
import { createRequire } from "node:module";

const require = createRequire(`${process.argv[2]}/`);
const { Server } = require("@modelcontextprotocol/sdk/server/index.js");
const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");

const object = { type: "object" };
const own = [
  { name: "offer", inputSchema: object, annotations: { readOnlyHint: true } },
  { name: "reply", inputSchema: object, outputSchema: { ...object, required: ["absent"] } },
];
let others = JSON.parse(process.argv[3] ?? "[]");

const capabilities = { tools: { listChanged: true }, prompts: {}, resources: {} };
const server = new Server({ name: "changing", version: "1" }, { capabilities });
server.fallbackRequestHandler = async ({ method, params }) => {
  if (method === "tools/list") {
    return params?.cursor ? { tools: others } : { tools: own, nextCursor: "others" };
  }
  if (method !== "tools/call") throw Object.assign(new Error("Not here"), { code: -32601 });
  if (params.name === "reply") return params.arguments;
  if (params.name === "offer") {
    others = params.arguments.tools;
    await server.sendToolListChanged();
  }
  return { content: [{ type: "text", text: `${params.name} ran in ${process.pid}` }] };
};
await server.connect(new StdioServerTransport());
