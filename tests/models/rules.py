"""What each provider refuses, in its own words. Each function yields the faults of one request.

The rules come from the providers' documentation and SDKs, and from the errors that their users
have reported. Where a limit depends on the model or the platform, this has the strictest:

- Anthropic's guide to vision allows 100 images with a window of 200,000 tokens, and else 600. It
  allows 5 MB of base64 for each on Bedrock and Vertex AI, and 10 MB on Anthropic's own API.
- Its page on errors has prefill refused from Claude 4.6 on.
- botocore's description of Converse allows a message 20 images and 5 documents, but the error that
  users report counts the documents of the whole request.
- xAI's SDK says 128 tools, and its errors say 200 or 350, by the model.
"""

import base64
import json
import re
from collections.abc import Iterator
from functools import cache
from io import BytesIO
from itertools import pairwise

import PIL.Image
from jsonschema import Draft202012Validator, SchemaError

Faults = Iterator[str]
_UNIONS = {"oneOf", "anyOf", "allOf"}
_NO_PREFILL = (
    "This model does not support assistant message prefill. "
    "The conversation must end with a user message."
)
_TOO_LARGE = (413, "Request exceeds the maximum allowed number of bytes.")
_GEMINI_PARTS = {"function_call": "functionCall", "function_result": "functionResponse"}
_checked: dict[str, bool] = {}


def too_large(path: str, size: int) -> tuple[int, str] | None:
    """The limits are those in the overview of Anthropic's API. Bedrock's words mislead."""
    limits = {
        "/messages": (32, _TOO_LARGE),
        ":streamRawPredict": (30, _TOO_LARGE),
        "/converse": (20, (400, "Input is too long for requested model.")),
    }
    passed = (fault for mark, (most, fault) in limits.items() if mark in path and size > most * 1e6)
    return next(passed, None)


def _nodes(value) -> list[dict]:
    """Every object in a JSON value."""
    found: list[dict] = []
    json.loads(json.dumps(value), object_hook=lambda node: found.append(node) or node)
    return found


def _is_valid(schema: dict) -> bool:
    if (key := json.dumps(schema)) not in _checked:
        try:
            _checked[key] = Draft202012Validator.check_schema(schema) is None
        except SchemaError:
            _checked[key] = False
    return _checked[key]


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _lacks_items(schema: dict) -> bool:
    return any(node.get("type") == "array" and "items" not in node for node in _nodes(schema))


@cache
def _picture(encoded: str) -> PIL.Image.Image | None:
    try:
        return PIL.Image.open(BytesIO(base64.urlsafe_b64decode(encoded)))
    except OSError:
        return None


def _is_pdf(encoded: str) -> bool:
    return b"%%EOF" in base64.urlsafe_b64decode(encoded)


def _claude_tools(tools: list[tuple[int, str, dict]]) -> Faults:
    for index, name, schema in tools:
        where = f"tools.{index}.custom"
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", name):
            yield f"{where}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'"
        if _UNIONS & schema.keys():
            problem = "input_schema does not support oneOf, allOf, or anyOf at the top level"
            yield f"{where}.input_schema: {problem}"
        if schema.get("type") != "object":
            yield f"{where}.input_schema.type: Input should be 'object'"
        if not _is_valid(schema):
            yield f"{where}.input_schema: JSON schema is invalid. It must match draft 2020-12"
        if not all(
            re.fullmatch(r"[\w.-]{1,64}", key, re.A) for key in schema.get("properties", ())
        ):
            yield f"{where}.input_schema.properties: Property keys should match pattern"
    if len({name for _, name, _ in tools}) < len(tools):
        yield "tools: Tool names must be unique."


def _claude_images(images: list[tuple[str, str]]) -> Faults:
    if len(images) > 100:
        yield f"Too much media: 0 document pages + {len(images)} images > 100"
    for media_type, encoded in images:
        if len(encoded) > 5 << 20:
            yield "image exceeds 5 MB maximum"
        if not (picture := _picture(encoded)):
            yield "Could not process image"
        elif picture.get_format_mimetype() != media_type:
            yield f"Image does not match the provided media type {media_type}"
        elif max(picture.size) > (2000 if len(images) > 20 else 8000):
            yield "At least one of the image dimensions exceed max allowed size"


def _claude_ids(ids: list[str]) -> Faults:
    if not all(re.fullmatch(r"[a-zA-Z0-9_-]+", each) for each in ids):
        yield "tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
    if len(set(ids)) < len(ids):
        yield "`tool_use` ids must be unique"


def _breakpoints(body: dict, key: str) -> Faults:
    if (count := sum(key in node for node in _nodes(body))) > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {count}."


def _blocks(content: str | list[dict]) -> list[dict]:
    """Anthropic takes a string as short for one block of text."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def claude_prefixes(body: dict) -> list[int]:
    """For each message and for the answer, a hash of all that its thinking is bound to."""
    start = [*body.get("tools", ()), *_blocks(body.get("system", []))]
    prefixes = [0]
    for blocks in start, *(_blocks(message["content"]) for message in body["messages"]):
        kept = [block for block in blocks if "thinking" not in block.get("type", "")]
        bare = [{**block, "cache_control": None} for block in kept]
        prefixes.append(hash((prefixes[-1], json.dumps(bare, sort_keys=True))))
    return prefixes[1:]


def anthropic(body: dict, signed: set[tuple[str, int]]) -> Faults:
    """`signed` has each signature that was given out, with the prefix that it was given for."""
    tools = enumerate(body.get("tools", ()))
    own = [(n, tool["name"], tool["input_schema"]) for n, tool in tools if "input_schema" in tool]
    yield from _claude_tools(own)
    yield from _breakpoints(body, "cache_control")
    messages = [each | {"content": _blocks(each["content"])} for each in body["messages"]]
    blocks = _nodes([each["content"] for each in messages])
    sources = [(each["type"], each["source"]) for each in blocks if "source" in each]
    yield from _claude_images([(s["media_type"], s["data"]) for k, s in sources if k == "image"])
    if not all(_is_pdf(source["data"]) for kind, source in sources if kind == "document"):
        yield "The PDF specified was not valid."
    yield from _claude_ids([each["id"] for each in blocks if each.get("type") == "tool_use"])
    if messages[0]["role"] != "user":
        yield 'messages: first message must use the "user" role'
    last = messages[-1]
    if last["role"] == "assistant" and last["content"][-1]["type"] != "server_tool_use":
        yield _NO_PREFILL
    for block in blocks:
        if block.get("type") == "text" and not block["text"].strip():
            yield "messages: text content blocks must contain non-whitespace text"
        if block.get("is_error") and any("source" in each for each in _nodes(block["content"])):
            yield "all content must be type `text` if `is_error` is true"
    due, prefixes = [], claude_prefixes(body)
    for index, message in enumerate([*messages, {"content": [{"type": "text"}]}]):
        if not (content := message["content"]):
            yield f"messages.{index}: all messages must have non-empty content"
            continue
        results = [block.get("tool_use_id") for block in content if block["type"] == "tool_result"]
        if set(results) - set(due):
            yield f"messages.{index}: unexpected `tool_use_id` found in `tool_result` blocks"
        if {block.get("tool_use_id") for block in content[: len(due)]} != set(due):
            yield "`tool_use` ids were found without `tool_result` blocks immediately after"
        due = [block["id"] for block in content if block["type"] == "tool_use"]
        if "thinking" in content[-1]["type"]:
            yield "The final block in an assistant message cannot be `thinking`."
        for block in (each for each in content if each["type"] == "thinking"):
            if (block["signature"], prefixes[index]) not in signed:
                yield f"messages.{index}: Invalid `signature` in `thinking` block"


def _openai_tools(functions: list[dict]) -> Faults:
    for index, function in enumerate(functions):
        name, schema = function["name"], function["parameters"]
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
            yield f"Invalid 'tools[{index}].name': string does not match pattern."
        invalid = f"Invalid schema for function '{name}':"
        if schema.get("type") != "object" or {*_UNIONS, "enum", "not"} & schema.keys():
            yield f"{invalid} schema must have type 'object' and not have 'oneOf' at the top level."
        if "properties" not in schema:
            yield f"{invalid} object schema missing properties."
        if _lacks_items(schema):
            yield f"{invalid} array schema missing items."
        if not _is_valid(schema):
            yield f"{invalid} it is not valid under any of the given schemas."


def _urls(value, kind: str) -> list[tuple[str, str]]:
    """The media type and the base64 of each data URL of one kind."""
    return re.findall(rf'"data:({kind}/\w+);base64,([^"]*)"', json.dumps(value))


def _openai_files(messages: list[dict]) -> Faults:
    if not all(_picture(encoded) for _, encoded in _urls(messages, "image")):
        yield "You uploaded an unsupported image. Please make sure your image is valid."
    if not all(_is_pdf(encoded) for _, encoded in _urls(messages, "application")):
        yield "The uploaded file could not be processed."


def _openai_calls(calls: list[tuple[str, str]], longest_id: int) -> Faults:
    for call_id, name in calls:
        if not 0 < len(call_id) <= longest_id:
            yield f"Invalid id: Expected a string with maximum length {longest_id}."
        if not re.fullmatch(r"[a-zA-Z0-9_-]+", name):
            yield "Invalid 'name': string does not match pattern '^[a-zA-Z0-9_-]+$'."


def chat(body: dict) -> Faults:
    messages, functions = body["messages"], [tool["function"] for tool in body.get("tools", ())]
    if len(functions) > 128:
        yield "Invalid 'tools': array too long. Expected an array with maximum length 128."
    yield from _openai_tools(functions)
    yield from _openai_files(messages)
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    yield from _openai_calls([(call["id"], call["function"]["name"]) for call in calls], 40)
    due: list[str] = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] != "tool":
            if due:
                yield "An assistant message with 'tool_calls' must be followed by tool messages."
            due = [call["id"] for call in message.get("tool_calls") or ()]
            if message["role"] == "assistant" and not (due or message.get("content")):
                yield "Invalid value for 'content': expected a string, got null."
        elif "claude" not in body["model"] and _urls(message, r"\w+"):
            yield "Image URLs are only allowed for messages with role 'user'."
        elif message["tool_call_id"] in due:
            due.remove(message["tool_call_id"])
        else:
            yield "Messages with role 'tool' must be a response to a preceding 'tool_calls'."
    if "claude" in body["model"]:  # A gateway passes Anthropic's refusals on.
        yield from _claude_tools([(n, f["name"], f["parameters"]) for n, f in enumerate(functions)])
        yield from _claude_ids([call["id"] for call in calls])
        yield from _claude_images(_urls(messages, "image"))
        yield from _breakpoints(body, "cache_control")
        if messages[-1]["role"] == "assistant":
            yield _NO_PREFILL
    elif "gpt" not in body["model"]:
        yield from template(body)
        if any(media_type == "image/webp" for media_type, _ in _urls(messages, "image")):
            yield "Failed to load image or audio file"  # llama.cpp's decoder lacks the format.


def template(body: dict) -> Faults:
    """The strictest of the chat templates that open models come with, which is Mistral's."""
    messages = [each for each in body["messages"] if each["role"] != "system"]
    turns = [each for each in messages if each["role"] != "tool" and not each.get("tool_calls")]
    if any((each["role"] == "user") != (index % 2 == 0) for index, each in enumerate(turns)):
        yield "After the optional system message, conversation roles must alternate."
    if any((a["role"], b["role"]) == ("tool", "user") for a, b in pairwise(messages)):
        yield "Unexpected role 'user' after role 'tool'"
    for call in (call for each in messages for call in each.get("tool_calls") or ()):
        if not _is_object(call["function"]["arguments"]):
            yield "Failed to parse tool call arguments as JSON"
        if "mistral" in body["model"] and not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            yield f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."


def responses(body: dict) -> Faults:
    items = body["input"]
    yield from _openai_tools([t for t in body.get("tools", ()) if t["type"] == "function"])
    yield from _openai_files(items)
    calls = [(i["call_id"], i["name"]) for i in items if i.get("type") == "function_call"]
    yield from _openai_calls(calls, 64)
    asked = [call_id for call_id, _ in calls]
    answered = [item["call_id"] for item in items if item.get("type") == "function_call_output"]
    for call_id in set(asked) - set(answered):
        yield f"No tool output found for function call {call_id}."
    for call_id in set(answered) - set(asked):
        yield f"No tool call found for function call output with call_id {call_id}."
    if len(set(asked)) < len(asked):
        yield "Duplicate item found. Remove duplicate items from your input and try again."
    for item, following in pairwise([*items, {"role": "user"}]):
        if item.get("type") == "reasoning" and following.get("role") == "user":
            yield f"Item '{item['id']}' of type 'reasoning' lacks its required following item."


def _gemini_schema(function: dict) -> dict:
    """It is either JSON Schema, or Google's own form, whose types are in capitals."""
    if "parameters" not in function:
        given = function.get("parameters_json_schema") or function.get("parametersJsonSchema")
        return given or {"type": "object"}
    text = json.dumps(function["parameters"])
    return json.loads(re.sub(r'"type": "[A-Z]+"', lambda found: found[0].lower(), text))


def _is_prompt(content: dict) -> bool:
    """Gemini checks signatures only in the current turn, which begins at the last such content."""
    return content["role"] == "user" and all("functionResponse" not in p for p in content["parts"])


def google(body: dict) -> Faults:
    declared = [f for tool in body.get("tools", ()) for f in tool.get("functionDeclarations", ())]
    for index, function in enumerate(declared):
        where = f"* GenerateContentRequest.tools[0].function_declarations[{index}]"
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", function["name"]):
            yield f"{where}.name: Invalid function name."
        schema = _gemini_schema(function)
        if schema.get("type") != "object" or not _is_valid(schema):
            yield f"{where}.parameters: the schema should be of type OBJECT."
        if _lacks_items(schema):
            yield f"{where}.parameters.properties.items: missing field."
        if set(schema.get("required", ())) - set(schema.get("properties", ())):
            yield f"{where}.parameters.required[0]: property is not defined"
    contents = body["contents"]
    for blob in (node for node in _nodes(contents) if "data" in node):
        media_type = blob.get("mimeType") or blob["mime_type"]
        if media_type == "image/gif":
            yield "Unsupported MIME type: image/gif"
        if not (_is_pdf if media_type.endswith("pdf") else _picture)(blob["data"]):
            yield "Unable to process input image or document."
    edge = {"role": None, "parts": []}
    prompts = [n for n, each in enumerate(contents) if _is_prompt(each)]
    for index, (before, content) in enumerate(pairwise([edge, *contents, edge])):
        calls = [part for part in before["parts"] if "functionCall" in part]
        if len(calls) != sum("functionResponse" in part for part in content["parts"]):
            yield "Please ensure that the number of function response parts is equal to the calls."
        if calls and index > max(prompts, default=0) and "thoughtSignature" not in calls[0]:
            yield "Function call is missing a thought_signature in functionCall parts."
        if before["role"] != "user" and any("functionCall" in part for part in content["parts"]):
            yield "Please ensure that function call turn comes immediately after a user turn."
    if not all(content["parts"] for content in contents):
        yield "Unable to submit request because it must include at least one parts field."


def interactions(body: dict) -> Faults:
    """The same models stand behind it, so its steps must make contents that Gemini takes."""
    contents: list[dict] = []
    for step in body["input"]:
        role = "user" if step["type"] in ("user_input", "function_result") else "model"
        part = {"content": step.get("content") or step.get("result")}
        if step["type"] in _GEMINI_PARTS:
            part[_GEMINI_PARTS[step["type"]]] = step
        if not contents or contents[-1]["role"] != role or step["type"] == "user_input":
            contents.append({"role": role, "parts": []})
        if step.get("signature"):
            part["thoughtSignature"] = step["signature"]
        contents[-1]["parts"].append(part)
    yield from google(
        {"contents": contents, "tools": [{"functionDeclarations": body.get("tools", [])}]}
    )


def cohere(body: dict) -> Faults:
    for function in (tool["function"] for tool in body.get("tools", ())):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", function["name"]):
            yield "invalid request: tool names can only contain certain characters (A-Za-z0-9_)"
        if function["parameters"].get("type") != "object":
            yield "schema must be an object"
    asked: list[str] = []
    for index, message in enumerate(body["messages"]):
        asked += [call["id"] for call in message.get("tool_calls", ())]
        if not (message.get("content") or message.get("tool_calls")):
            yield f"invalid request: message {index} must have non-empty content or tool calls"
        if message["role"] == "tool" and message["tool_call_id"] not in asked:
            yield "tool call id not found in previous tool calls"
    if len(set(asked)) < len(asked):
        yield "cannot have duplicate tool ids"


def xai(body: dict) -> Faults:
    names = [tool["function"]["name"] for tool in body.get("tools", ())]
    if len(names) > 200:
        given = f"{len(names)} tools have been provided"
        yield f"Maximum tools limit reached. {given} but the maximum is 200."
    if len(set(names)) < len(names):
        yield "Duplicate tool names"
    for message in body["messages"]:
        calls = message.get("toolCalls", ())
        if not (calls or any(any(part.values()) for part in message.get("content", ()))):
            yield "Invalid request content: Each message must have at least one content element."
        if not all(_is_object(call["function"]["arguments"]) for call in calls):
            yield "The arguments to a tool_call are not a valid JSON string."
    for media_type, encoded in _urls(body["messages"], "image"):
        if media_type not in ("image/png", "image/jpeg") or not _picture(encoded):
            yield "Unsupported content-type of the image."


def _bedrock_files(messages: list[dict]) -> Faults:
    documents = [block["document"] for block in _nodes(messages) if "document" in block]
    if len(documents) > 5:
        yield "You can't include more than 5 documents in a request."
    if len({each["name"] for each in documents}) < len(documents):
        yield "Messages can't contain duplicate document names."
    if any(len(each["source"]["bytes"]) > 6e6 for each in documents):
        yield "The maximum document size is 4.5 MB."
    for content in (message["content"] for message in messages):
        if (images := sum("image" in block for block in _nodes(content))) > 20:
            yield f"too many images and documents: {images} + 0 > 20"
        kinds = {kind for block in content for kind in block}
        if "document" in kinds and "text" not in kinds:
            yield "A text block must be included when using documents."


def bedrock(body: dict) -> Faults:
    listed = body.get("toolConfig", {}).get("tools", ())
    specs = [tool["toolSpec"] for tool in listed if "toolSpec" in tool]
    yield from _claude_tools(
        [(n, s["name"], s["inputSchema"]["json"]) for n, s in enumerate(specs)]
    )
    yield from _breakpoints(body, "cachePoint")
    messages = body["messages"]
    yield from _bedrock_files(messages)
    blocks = _nodes(messages)
    calls = [block["toolUse"] for block in blocks if "toolUse" in block]
    yield from _claude_ids([call["toolUseId"] for call in calls])
    if not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", call["name"]) for call in calls):
        yield "Value at 'toolUse.name' failed to satisfy constraint"
    if any(len(call["toolUseId"]) > 64 for call in calls):
        yield "Value at 'toolUse.toolUseId' failed to satisfy constraint"
    images = [block["image"] for block in blocks if "image" in block]
    yield from _claude_images([(f"image/{i['format']}", i["source"]["bytes"]) for i in images])
    if calls and not specs:
        yield "The toolConfig field must be defined when using toolUse and toolResult blocks."
    if [each["role"] for each in messages] != ["user", "assistant"] * (len(messages) // 2) + [
        "user"
    ]:
        yield "A conversation must alternate between user and assistant roles."
    if any(not block["text"].strip() for block in blocks if block.keys() == {"text"}):
        yield "The text field in the ContentBlock object is blank."
    for before, after in pairwise([{"content": []}, *messages]):
        asked = {b["toolUse"]["toolUseId"] for b in before["content"] if "toolUse" in b}
        if asked != {b["toolResult"]["toolUseId"] for b in after["content"] if "toolResult" in b}:
            yield "Expected toolResult blocks for the toolUse blocks of the previous turn."
