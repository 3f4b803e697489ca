// `fetch` parses HTTP with WebAssembly, and each request here compiles more of that.
import { createServer } from "node:http"

let count = 0

/** A module whose function `f` returns a number below 64. */
const moduleReturning = number =>
  Uint8Array.of(
    ...[0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 96, 0, 1, 127, 3, 2, 1, 0],
    ...[7, 5, 1, 1, 102, 0, 0, 10, 6, 1, 4, 0, 65, number, 11],
  )

createServer(async (request, response) => {
  if (request.url === "/module") return response.end(moduleReturning(++count))
  const code = await (await fetch("http://127.0.0.1:8000/module")).arrayBuffer()
  response.end(`${(await WebAssembly.instantiate(code)).instance.exports.f()}`)
}).listen(8000)
