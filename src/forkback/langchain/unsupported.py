"""What Deep Agents has and Forkback does not, each with what to use in its place."""

_A_GRAPH = "Call the graph from a tool, or give the subagent a system_prompt and tools."
_PERMISSIONS = "Limit the branch with repo.branch(name, permissions=Permissions(...))."
_PROFILES = "Pass system_prompt=, builtin_tools= and a ProviderModel to create_deep_agent."
_BACKEND = "Use the default backend, which is the branch's sandbox, or write a backends.Backend."
_EVENTS = "Use astream with stream_mode=['messages', 'updates']."
_HISTORY = "Pass checkpointer=Repo.open(path), and use repo.log(thread_id) and repo.fork(step)."
_CONTEXT = "Use context_limits=ContextLimits(...)."
_STATIC_PAUSE = "Use interrupt_on=, or take one step at a time from stream."
_SUBAGENTS = "Use subagents=."


def _each(names: str, replacement: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), replacement)


ARGUMENTS = {
    "permissions": _PERMISSIONS,
    "cache": "Set cache= on the chat model, or replay a branch with repo.replay.",
    "debug": "Print the chunks of stream, or read result.branch.log().",
    "instructions": "Use system_prompt=.",
}
SUBAGENT_KEYS = {
    "runnable": _A_GRAPH,
    "graph_id": "Use forkback.AsyncSubAgent, with agent= or url=.",
    "response_format": "Ask for the format in its system_prompt, or call an agent from a tool.",
    "mode": "A subagent starts with no messages, so put what it needs in the task's description.",
}
CALL_OPTIONS = {
    **_each("interrupt_before interrupt_after", _STATIC_PAUSE),
    **_each("debug print_mode", "Print the chunks of stream."),
    "output_keys": "Take those keys from the result.",
    "stream_mode": "Use stream.",
    "checkpoint_id": _HISTORY,
}
METHODS = {
    **_each("astream_events stream_events astream_log", _EVENTS),
    **_each("get_state_history aget_state_history", _HISTORY),
    **_each("update_state aupdate_state", "Pass the update to the next invoke, in its input."),
    **_each("batch abatch", "Call invoke from threads, or gather calls of ainvoke."),
    **_each("get_graph aget_graph nodes", "There is no graph. `forkback ui` draws a run's steps."),
    **_each("as_tool pipe", "Wrap it in a function that calls invoke."),
}
MIDDLEWARE = {
    **_each("SummarizationMiddleware SummarizationToolMiddleware", _CONTEXT),
    **_each("SubAgentMiddleware AsyncSubAgentMiddleware", _SUBAGENTS),
    "ContextEditingMiddleware": _CONTEXT,
    "FilesystemMiddleware": "Use backend= and builtin_tools=.",
    "HumanInTheLoopMiddleware": "Use interrupt_on=.",
    "MemoryMiddleware": "Use memory=.",
    "ModelCallLimitMiddleware": "Use recursion_limit in the config, or run(max_steps=...).",
    "ModelFallbackMiddleware": "Use model.with_fallbacks([...]) as the model.",
    "ModelRetryMiddleware": "Set max_retries on the model.",
    "RubricMiddleware": "Use forkback.meta.best_of with a check.",
    "ShellToolMiddleware": "Run on a branch of a Repo, which has a shell.",
    "SkillsMiddleware": "Use skills=.",
}
IMPORTS = {
    **MIDDLEWARE,
    **_each("HarnessProfile HarnessProfileConfig register_harness_profile", _PROFILES),
    **_each("ProviderProfile register_provider_profile", _PROFILES),
    **_each("BackendProtocol ContextHubBackend LangSmithSandbox", _BACKEND),
    "CompiledSubAgent": _A_GRAPH,
    "DeepAgentState": "Derive your state_schema from TypedDict.",
    "FilesystemPermission": _PERMISSIONS,
    "GeneralPurposeSubagentProfile": "Pass a subagent that is named 'general-purpose'.",
}


def refusal(what: str, replacement: str) -> str:
    return f"Forkback does not support {what}. {replacement}"
