"""One prompt: take in the user's edits, run the agent, and offer its changes."""

import asyncio
from collections.abc import Iterable
from typing import Any, Literal

from acp import Client, schema
from pydantic_core import to_json

from forkback.agent.agent import Result
from forkback.agent.decisions import Command
from forkback.agent.run import MAX_STEPS
from forkback.agent.stream import Chunk, follow
from forkback.errors import ConflictError, ForkbackError
from forkback.integrations.acp.content import from_prompt
from forkback.integrations.acp.session import Session
from forkback.integrations.acp.view import notice, words
from forkback.repo.repo import Branch
from forkback.repo.report import count
from forkback.threads import in_thread, to_the_end
from forkback.trace.commit import Commit
from forkback.trace.conversation import Interrupt
from forkback.trace.messages import UserMessage

_Options = dict[str, tuple[str, Any]]
"""The label and the kind of each answer, by its id."""
_APPROVE: _Options = {
    "approve": ("Allow", "allow_once"),
    "always": ("Allow in this conversation", "allow_always"),
}
_REJECT: _Options = {"reject": ("Reject", "reject_once")}
_REVIEW: _Options = {
    "apply": ("Apply", "allow_once"),
    "always": ("Apply after every round", "allow_always"),
    "later": ("Not yet", "reject_once"),
    "rewind": ("Take back this round", "reject_once"),
}


class Exchange:
    def __init__(self, editor: Client, session: Session) -> None:
        self._editor = editor
        self._session = session
        self._view = session.view

    async def take(self, blocks: Iterable[object]) -> Literal["end_turn", "max_turn_requests"]:
        session = self._session
        message = await in_thread(lambda: from_prompt(blocks))  # Scaling an image takes a while.
        branch = await to_the_end(session.branch)
        await self._tell(session.take_notices())
        try:
            await self._tell((await to_the_end(branch.sync)).notices)
        except ConflictError as error:
            await self._tell([f"The agent does not see your latest edits. {error}"])
        start, steps = branch.head, session.defaults.max_steps or MAX_STEPS
        try:
            result = await self._run(message, branch, steps)
            while result.interrupts:
                decisions = {each.id: await self._decide(each) for each in result.interrupts}
                result = await self._run(Command(decisions), branch, steps)
        finally:
            await self.send(self._view.unfinished())
        if result.output is not None and not isinstance(result.output, str):
            await self.send([words(f"```json\n{to_json(result.output, indent=2).decode()}\n```")])
        await self._review(branch, start, done=result.status == "done")
        return "end_turn" if result.status == "done" else "max_turn_requests"

    async def send(self, updates: Iterable[Any]) -> None:
        for update in updates:
            await self._editor.session_update(session_id=self._session.name, update=update)

    async def _tell(self, notices: Iterable[str]) -> None:
        await self.send(map(notice, notices))

    async def _run(self, prompt: UserMessage | Command, branch: Branch, steps: int) -> Result[Any]:
        agent = self._session.agent
        chunks = agent.astream(prompt, branch=branch, max_steps=steps, subgraphs=True)
        result: Result[Any] = await follow(chunks, self._show)
        return result

    async def _show(self, chunk: Chunk) -> None:
        data, within = chunk["data"], chunk["ns"]
        if chunk["type"] == "messages" and not within and data[0].text:
            await self.send([words(data[0].text)])
        elif chunk["type"] == "updates":
            (update,) = data.values()
            updates = self._view.step(update["commit"], within, update["agent"])
            await self.send(await to_the_end(list, updates))

    async def _decide(self, asked: Interrupt) -> str:
        allowed, call = self._session.allowed, self._view.question(asked)
        may_approve = "approve" in asked.allowed_decisions
        if may_approve and asked.name in allowed:
            return "approve"
        may_reject = "reject" in asked.allowed_decisions
        options = (_APPROVE if may_approve else {}) | (_REJECT if may_reject else {})
        if not options:
            raise ForkbackError(
                f"{asked.name} may only be edited, which an editor cannot do. "
                f"Use `forkback resume {self._session.name} --decide`."
            )
        answer = await self._ask(call, options)
        if answer == "reject":
            return answer
        if answer == "always":
            allowed.add(asked.name)
        await self._report(call, "in_progress")
        return "approve"

    async def _review(self, branch: Branch, start: Commit, *, done: bool) -> None:
        """Ask whether all that is not yet in the workspace should go there."""
        session = self._session
        files, content = await to_the_end(self._view.diffs, branch)
        if not files:
            return
        about: dict[str, Any] = {
            "tool_call_id": f"apply-{branch.head.short_id}",
            "title": f"Apply {count(files, 'changed file')} to the workspace",
            "kind": "edit",
            "status": "pending",
            "content": content,
        }
        await self.send([schema.ToolCallStart(**about)])
        call, status = schema.ToolCallUpdate(**about), "failed"
        kept = f"The changes are kept on the branch. `forkback apply {branch.name}` writes them."
        try:
            answer = "apply" if session.applies and done else await self._ask(call, _REVIEW)
            session.applies |= answer == "always"
            if answer == "later":
                await self._tell([kept])
                return
            if answer == "rewind":
                report = await to_the_end(branch.revert, start)
            else:
                report, status = await to_the_end(branch.repo.apply, branch), "completed"
            await self._tell(
                [f"{report.summary} `forkback undo` takes that back.", *report.notices]
            )
        except ConflictError as error:
            await self._tell([str(error), kept])
        finally:
            await self._report(call, status)

    async def _report(self, call: schema.ToolCallUpdate, status: Any) -> None:
        await self.send([schema.ToolCallProgress(tool_call_id=call.tool_call_id, status=status)])

    async def _ask(self, call: schema.ToolCallUpdate, options: _Options) -> str:
        response = await self._editor.request_permission(
            session_id=self._session.name,
            tool_call=call,
            options=[
                schema.PermissionOption(option_id=key, name=label, kind=kind)
                for key, (label, kind) in options.items()
            ],
        )
        if not isinstance(response.outcome, schema.AllowedOutcome):
            raise asyncio.CancelledError
        if (answer := response.outcome.option_id) not in options:
            raise ForkbackError(f"The editor chose {answer!r:.80}, which was not on offer.")
        return answer
