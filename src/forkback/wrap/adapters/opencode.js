// Reports opencode's prompts and tool calls to Forkback, and writes a transcript for each session.
// The adapter puts a line before this one, which defines FORKBACK.
import { spawnSync } from "node:child_process";
import { appendFileSync, mkdirSync } from "node:fs";

export const Forkback = async ({ client }) => {
  const subagents = new Set();
  const turns = new Map();
  const replies = new Map();
  const untold = [];
  const transcript = (session) => `${FORKBACK.home}/transcripts/${session}.jsonl`;

  function write(session, line) {
    if (!subagents.has(session)) appendFileSync(transcript(session), `${JSON.stringify(line)}\n`);
  }

  // It blocks, as `opencode run` exits without waiting for the handlers of events.
  function ask(event, session, facts = {}) {
    const isSubagent = subagents.has(session);
    const input = JSON.stringify({
      hook_event_name: event,
      transcript_path: session && !isSubagent ? transcript(session) : undefined,
      agent_id: isSubagent ? session : undefined,
      turn_id: turns.get(session),
      ...facts,
    });
    const reply = spawnSync("/bin/sh", [FORKBACK.ask], { input, encoding: "utf8" }).stdout;
    if (reply) untold.push(JSON.parse(reply).systemMessage);
    // A toast that is up while a prompt opens the session's screen stays behind that screen, as
    // do those that replace it. So it waits for the turn's first call, or for its end.
    if (untold.length && !["SessionStart", "UserPromptSubmit"].includes(event)) {
      const body = { message: untold.splice(0).join("\n"), variant: "warning" };
      client.tui.showToast({ body }).catch(() => {});
    }
  }

  function onPart(part) {
    const status = part.state?.status;
    if (status === "pending" || status === "running") return;
    if (part.type === "text" && part.time) replies.set(part.sessionID, part.text);
    write(part.sessionID, { part });
    // No hook follows a call that fails, so Forkback is made to read it from the transcript.
    if (status === "error") ask("PreToolUse", part.sessionID);
  }

  mkdirSync(`${FORKBACK.home}/transcripts`, { recursive: true });
  ask("SessionStart");
  return {
    async event({ event: { type, properties } }) {
      const { info, part, sessionID, messageID, partID } = properties;
      if (type === "session.created" || type === "session.updated") {
        if (info.parentID) subagents.add(info.id);
        write(info.id, { session: info });
      } else if (type === "message.updated") {
        write(info.sessionID, { message: info });
      } else if (type === "message.part.updated") {
        onPart(part);
      } else if (type === "message.removed" || type === "message.part.removed") {
        write(sessionID, { removed: partID ?? messageID });
      } else if (type === "session.idle" && turns.has(sessionID)) {
        ask("Stop", sessionID, { last_assistant_message: replies.get(sessionID) });
        turns.delete(sessionID);
        replies.delete(sessionID);
      }
    },
    async "chat.message"({ sessionID }, { message, parts }) {
      turns.set(sessionID, message.id);
      const typed = parts.filter((part) => part.type === "text" && !part.synthetic);
      ask("UserPromptSubmit", sessionID, { prompt: typed.map((part) => part.text).join("\n") });
    },
    async "tool.execute.after"({ tool, sessionID, callID, args }, result) {
      const call = { tool_name: tool, tool_use_id: callID, tool_input: args };
      const field = result?.metadata?.exit ? "error" : "tool_response";
      ask("PostToolUse", sessionID, { ...call, [field]: result?.output ?? result });
    },
    async "shell.env"(_, { env }) {
      Object.assign(env, FORKBACK.variables);
    },
  };
};
