// Click the page's button, have the page drawn, open another tab, and print the button's text.
import assert from "node:assert"
import { once } from "node:events"
import { readdir, readFile } from "node:fs/promises"
import { setTimeout as sleep } from "node:timers/promises"

const devtools = async (path, method) => await fetch(`http://127.0.0.1:9222/json/${path}`, { method })

async function send(tab, method, params) {
  const socket = new WebSocket(tab.webSocketDebuggerUrl)
  await once(socket, "open")
  socket.send(JSON.stringify({ id: 1, method, params }))
  const [{ data }] = await once(socket, "message", { signal: AbortSignal.timeout(40_000) })
  socket.close()
  return JSON.parse(data).result
}

const evaluate = async (tab, expression) =>
  (await send(tab, "Runtime.evaluate", { expression }))?.result.value

let page
while (!page || !(await evaluate(page, "!!document.querySelector('button')")))
  page = (await (await devtools("list")).json()).find(tab => tab.url.endsWith("page.html"))
await evaluate(page, "document.querySelector('button').click()")
assert((await send(page, "Page.captureScreenshot")).data.length > 1000)

const other = await (await devtools("new", "PUT")).json()
assert.equal(await evaluate(other, "6 * 7"), 42)
await devtools(`close/${other.id}`)
console.log(await evaluate(page, "document.querySelector('button').textContent"))

// Let the browser finish with the closed tab. While it is starting a process and writing its
// profile at once, there is a moment in which it cannot be dumped, and a fork would restart it.
async function activity() {
  const others = (await readdir("/proc")).filter(name => name > 1 && name != process.pid)
  const stats = others.map(pid => readFile(`/proc/${pid}/stat`, "utf8").catch(() => ""))
  return (await Promise.all(stats)).map(stat => stat.split(" ").slice(0, 15)).join()
}
for (let before, now = await activity(); now != before; now = await activity()) {
  before = now
  await sleep(200)
}
