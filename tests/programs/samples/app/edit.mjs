// Change the title as an editor would, and follow the hot update as the page would.
import assert from "node:assert"
import { on } from "node:events"
import { readFileSync, renameSync, writeFileSync } from "node:fs"

const get = async path => (await fetch(`http://127.0.0.1:5173${path}`)).text()
const title = process.argv[2] ?? `Shop ${Date.now()}`

await get("/src/main.tsx")
await get("/src/App.tsx")
const socket = new WebSocket("ws://127.0.0.1:5173", "vite-hmr")
for await (const [{ data }] of on(socket, "message", { signal: AbortSignal.timeout(60_000) })) {
  const { type, updates } = JSON.parse(data)
  if (type === "connected") {
    writeFileSync("App.new", readFileSync("src/App.tsx", "utf8").replace(/".*"/, `"${title}"`))
    renameSync("App.new", "src/App.tsx")
  } else if (type === "update") {
    const compiled = await get(`${updates[0].path}?t=${updates[0].timestamp}`)
    assert(compiled.includes(`const title = "${title}"`) && compiled.includes("jsxDEV"), compiled)
    break
  }
}
socket.close()
console.log(await get("/api/hot-updates"))
