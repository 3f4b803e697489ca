import react from "@vitejs/plugin-react"
import pg from "pg"
import { createClient } from "redis"

// The connections open at the first request, and stay open.
const database = new pg.Pool({ user: "app", database: "postgres", idleTimeoutMillis: 0 })
let cache
let hotUpdates = 0

const routes = {
  "/api/hot-updates": async () => hotUpdates,
  "/api/shop": async () => {
    cache ??= await createClient().connect()
    const { rows } = await database.query("SELECT name FROM items ORDER BY name")
    return { items: rows.map(row => row.name), cart: await cache.get("cart") }
  },
}

const api = {
  name: "api",
  handleHotUpdate({ file }) {
    if (file.endsWith("App.tsx")) hotUpdates++
  },
  configureServer(server) {
    for (const [path, route] of Object.entries(routes))
      server.middlewares.use(path, (_, response) =>
        route().catch(String).then(result => response.end(JSON.stringify(result))),
      )
  },
}

export default { plugins: [react(), api], server: { host: "127.0.0.1" } }
