"""The agent that `create_deep_agent` gives, which also answers the calls of a LangGraph graph."""

from collections.abc import AsyncGenerator, Generator, Mapping
from typing import TYPE_CHECKING, Any, Self

from forkback.agent.agent import Agent, Output, Spec
from forkback.agent.definition import Definition
from forkback.errors import UsageError
from forkback.langchain.arguments import require_extra
from forkback.langchain.unsupported import METHODS, refusal
from forkback.threads import blocking, blocking_generator, to_the_end
from forkback.trace.messages import UserMessage

if TYPE_CHECKING:
    from forkback.langchain.thread import Thread

Config = Mapping[str, Any] | None


class DeepAgent(Agent[Output]):
    """The methods that take an input such as `{"messages": [...]}` need `forkback[langchain]`."""

    def __init__(self, definition: Definition, spec: Spec, *configs: Config) -> None:
        super().__init__(definition, spec)
        self._configs = configs

    def with_config(self, config: Config = None, **settings: Any) -> Self:
        """A copy whose calls start from this config."""
        return type(self)(self._definition, self._spec, *self._configs, config, settings)

    def invoke(self, input: Any, config: Config = None, **options: Any) -> Any:
        """Run to the end or to an interrupt, and give the thread's state, with its `messages`."""
        return blocking(self._invoke)(input, config, True, **options)

    async def ainvoke(self, input: Any, config: Config = None, **options: Any) -> Any:
        return await self._invoke(input, config, False, **options)

    def stream(
        self, prompt: Any = None, config: Config = None, **options: Any
    ) -> Generator[Any, None, None]:
        """As `Agent.stream`. With a dict or a config, the chunks have LangGraph's shapes."""
        return blocking_generator(self._stream)(prompt, config, True, options)

    def astream(
        self, prompt: Any = None, config: Config = None, **options: Any
    ) -> AsyncGenerator[Any, None]:
        return self._stream(prompt, config, False, options)

    def get_state(self, config: Config = None) -> Any:
        """LangGraph's StateSnapshot of a thread. Its `metadata["branch"]` is the branch."""
        return self._thread(config).snapshot()

    async def aget_state(self, config: Config = None) -> Any:
        return await to_the_end(self.get_state, config)

    if not TYPE_CHECKING:  # A type checker would take this to mean that every name exists.

        def __getattr__(self, name: str) -> Any:
            if name in METHODS:
                raise AttributeError(refusal(name, METHODS[name]))
            return super().__getattribute__(name)

    async def _invoke(self, given: Any, config: Config, blocks: bool, **options: Any) -> Any:
        version = _version(options)
        return await self._thread(config, blocks, **options).invoke(given, version)

    def _stream(
        self, prompt: Any, config: Config, blocks: bool, options: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        prompt = options.pop("input", prompt)
        is_native = (
            "branch" in options or isinstance(prompt, str | UserMessage) or not self._configs
        )
        if config is None and is_native and not isinstance(prompt, Mapping):
            return super().astream(prompt, **options)
        modes, subgraphs = options.pop("stream_mode", None), options.pop("subgraphs", False)
        version = _version(options)
        thread = self._thread(config, blocks, **options)
        from forkback.langchain.stream import GraphStream

        return GraphStream(thread, modes, subgraphs, version).chunks(prompt)

    def _thread(
        self, config: Config, blocks: bool = False, context: object = None, **options: Any
    ) -> "Thread":
        require_extra()
        from forkback.langchain.thread import Thread, check_options

        check_options(options)
        return Thread(self, [*self._configs, config], context, blocks)


def _version(options: dict[str, Any]) -> str:
    version: str = options.pop("version", "v1")
    if version not in ("v1", "v2"):
        raise UsageError(f'Unknown version {version!r}. Use "v1" or "v2".')
    return version
