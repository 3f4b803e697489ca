// A branch's running server, in a frame. The frame has a site of its own and is told no referrer,
// so the app gets nothing of this page.

import { button, el, fill, link, load, remarks, set } from "./page.js";
import { get, post } from "./server.js";

// The app may not steer this tab away, so there is no "allow-top-navigation".
const SANDBOX = "allow-scripts allow-same-origin allow-forms allow-modals allow-popups allow-downloads";
const TRIES = 20;
const PAUSE_MS = 500;

// Opening an app wakes its branch and runs its code in the browser, so it waits for a click.
const allowed = new Set();

export function allowApps(branches) {
  for (const branch of branches) allowed.add(branch);
}

// `onAsk` is called when the user asks for the app, and must lead to `update`.
export function appView(branch, onAsk) {
  const element = el("div.app");
  let isOpen = false;
  async function update(head) {
    if (isOpen) return;
    isOpen = allowed.has(branch);
    if (isOpen) return load(fill(element, el("p.screen", "Waking it…")), () => open(branch));
    const ports = await get("ports", { branch }).catch(() => []);
    const state = ports.length ? `It listens on ${ports.join(", ")}.` : "Its processes may be parked.";
    const offer = el("div.screen", button("Show running apps", onAsk), el("p.note", state));
    if (!isOpen) fill(element, (ports.length > 0 || head.running > 0) && offer);
  }
  return { element, update };
}

async function open(branch) {
  const notices = [];
  // A server that had to be restarted takes a moment to listen.
  for (let tries = 0; tries < TRIES; tries++) {
    const found = await post("open", { branch });
    notices.push(...found.notices);
    if (found.servers.length) return [browser(branch, found.servers), remarks(notices)];
    await new Promise((resume) => setTimeout(resume, PAUSE_MS));
  }
  throw new Error([...notices, `Nothing listens on a port in ${branch}. Start its server there.`].join("\n"));
}

function browser(branch, servers) {
  const frame = set(el("iframe"), { title: `The app of ${branch}`, sandbox: SANDBOX, referrerpolicy: "no-referrer" });
  const inTab = set(link("Open in a tab"), {
    target: "_blank",
    rel: "noopener noreferrer",
    title: "Use a tab if the app refuses to be framed, or needs a login.",
  });
  const ports = servers.map(([port, address], index) => {
    const show = () => {
      frame.src = inTab.href = address;
      for (const [each, choice] of ports.entries()) set(choice, { "aria-pressed": each === index });
    };
    return set(button(`:${port}`, show), { title: `Load port ${port}` });
  });
  ports[0].click();
  return el("div.browser", el("div.bar", ports, inTab), frame);
}
