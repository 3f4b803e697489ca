// Calling the server.

const TOKEN = new URLSearchParams(location.search).get("token");

// The request got no answer, so it is not known whether it was carried out.
export class Unreachable extends Error {
  message = "The viewer's server does not answer. Is `forkback ui` still running?";
}

export const get = (route, query, signal) => request(route, query, { signal });
export const post = (route, values) => request(route, {}, { method: "POST", body: JSON.stringify(values) });

async function request(route, query, options) {
  let response, text;
  try {
    response = await fetch(`api/${route}?${new URLSearchParams({ ...query, token: TOKEN })}`, options);
    text = await response.text();
  } catch {
    throw new Unreachable();
  }
  if (!response.ok) throw new Error(text);
  return JSON.parse(text);
}
