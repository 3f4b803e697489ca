"""LangChain's own chat models, as a ported program would make them, at the strict server."""

from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_mistralai import ChatMistralAI
from langchain_openai import ChatOpenAI

from forkback.langchain.model import ChatModel

# The server answers all but Bedrock only in streams.
CHAT_MODELS = {
    "ChatAnthropic": lambda url: ChatAnthropic(model="claude-sonnet-4-6", streaming=True),
    "ChatOpenAI": lambda url: ChatOpenAI(model="gpt-4.1", streaming=True),
    "ChatOpenAI, Responses": lambda url: ChatOpenAI(
        model="gpt-5.6-terra", use_responses_api=True, streaming=True
    ),
    "ChatOpenAI, local": lambda url: ChatOpenAI(model="mistral-small", streaming=True),
    "ChatGoogleGenerativeAI": lambda url: ChatGoogleGenerativeAI(
        model="gemini-3.8-flash", base_url=url, streaming=True
    ),
    "ChatMistralAI": lambda url: ChatMistralAI(
        model="mistral-large-latest", base_url=f"{url}/v1", api_key="made-up", streaming=True
    ),
    "ChatBedrockConverse": lambda url: ChatBedrockConverse(model="us.anthropic.claude-sonnet-4-6"),
}


def chat_model(name: str, server) -> ChatModel:
    return ChatModel(CHAT_MODELS[name](server.url))
