"""Uses the front at OLLAMA_HOST through five Python clients, each with its defaults.

`smol` is a trained model. The others recite a script, so their answers are known: `actor` has a Go
template, `jinja` has a Jinja one, and `clerk` answers in JSON.
"""
import json
import os
from typing import Any, Literal

import instructor
import litellm
import ollama
import openai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama
from pydantic import BaseModel

ADDRESS = os.environ["OLLAMA_HOST"]
SCRIPTED = ["actor", "jinja"]
QUESTION = "What is the capital of Italy?"
MESSAGES: list[Any] = [{"role": "user", "content": QUESTION}]
ARGUMENTS = {"a": 1, "b": 2}


class Country(BaseModel):
    capital: Literal["Rome", "Paris"]
    is_large: bool


class Trip(BaseModel):
    """It is nested, so its schema has a reference."""

    country: Country
    by: Literal["ship", "train"] | None


class Capital(BaseModel):
    city: str


class Sum(BaseModel):
    a: int
    b: int


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


TOOLS: list[Any] = [
    {"type": "function", "function": {"name": "add", "parameters": Sum.model_json_schema()}}
]


def use_ollama() -> None:
    assert "smol:latest" in [model.model for model in ollama.list().models]
    assert ollama.show("smol").details.quantization_level == "F16"

    greedy = {"temperature": 0, "num_predict": 20}
    first = ollama.generate("smol", QUESTION, options=greedy)
    assert "Rome" in first.response, first
    second = ollama.generate("smol", "And of Spain?", context=first.context, options=greedy)
    assert "Madrid" in second.response, second
    [loaded] = ollama.ps().models
    [stored] = [model for model in ollama.list().models if model.model == loaded.model]
    assert loaded.size > stored.size, "the cache counts too"

    Trip.model_validate_json(
        ollama.chat("smol", MESSAGES, format=Trip.model_json_schema()).message.content
    )
    for model in SCRIPTED:
        use_ollama_on(model)


def use_ollama_on(model: str) -> None:
    parts = [part.message for part in ollama.chat(model, MESSAGES, stream=True)]
    assert "".join(part.thinking or "" for part in parts) == "Italy?", parts
    assert "".join(part.content for part in parts).startswith("Rome."), parts
    assert ollama.chat(model, MESSAGES, think=False).message.thinking is None

    formatted = ollama.chat(model, MESSAGES, format=Trip.model_json_schema(), think=True).message
    assert formatted.thinking == "Italy?", formatted
    Trip.model_validate_json(formatted.content)

    asked = ollama.chat(model, MESSAGES, tools=[add]).message
    assert asked.tool_calls[0].function.arguments == ARGUMENTS, asked
    result = {"role": "tool", "content": "3", "tool_name": "add"}
    answer = ollama.chat(model, [*MESSAGES, asked, result], tools=[add]).message
    assert answer.content.startswith("Rome."), answer


def use_openai() -> None:
    client = openai.OpenAI(base_url=f"{ADDRESS}/v1", api_key="unused")
    assert client.models.retrieve("smol").id == "smol"
    chat = client.chat.completions

    request: dict[str, Any] = {"model": "smol", "messages": MESSAGES}
    greedy = request | {"temperature": 0, "max_tokens": 20}
    whole = chat.create(**greedy)
    assert "Rome" in whole.choices[0].message.content, whole
    *parts, last = chat.create(**greedy, stream=True, stream_options={"include_usage": True})
    streamed = "".join(part.choices[0].delta.content for part in parts)
    assert streamed == whole.choices[0].message.content
    assert last.usage.total_tokens == whole.usage.total_tokens, last
    assert chat.parse(**request, response_format=Trip).choices[0].message.parsed

    for model in SCRIPTED:
        with chat.stream(model=model, messages=MESSAGES, tools=TOOLS) as stream:
            choice = stream.get_final_completion().choices[0]
        assert choice.finish_reason == "tool_calls", choice
        [call] = choice.message.tool_calls
        assert json.loads(call.function.arguments) == ARGUMENTS, call

        result = {"role": "tool", "content": "3", "tool_call_id": call.id}
        history = [*MESSAGES, choice.message, result]
        answer = chat.create(model=model, messages=history, tools=TOOLS).choices[0].message
        assert answer.content.startswith("Rome."), answer


def use_langchain() -> None:
    assert isinstance(ChatOllama(model="smol").with_structured_output(Trip).invoke(QUESTION), Trip)
    for model in SCRIPTED:
        chat = ChatOllama(model=model)
        assert chat.invoke(QUESTION).content.startswith("Rome.")
        assert isinstance(chat.with_structured_output(Trip).invoke(QUESTION), Trip)

        adder = tool(add)
        with_tool = chat.bind_tools([adder])
        asked = with_tool.invoke(QUESTION)
        result = adder.invoke(asked.tool_calls[0])
        assert result.content == "3", result
        answer = with_tool.invoke([HumanMessage(QUESTION), asked, result])
        assert answer.content.startswith("Rome."), answer


def use_litellm() -> None:
    def ask(model: str, **arguments: Any) -> Any:
        reply = litellm.completion(model, MESSAGES, api_base=ADDRESS, **arguments)
        return reply.choices[0].message

    # These use /api/generate and /api/chat.
    for provider in ["ollama", "ollama_chat"]:
        assert ask(f"{provider}/actor").content == "Rome."
        Trip.model_validate_json(ask(f"{provider}/smol", response_format=Trip).content)
    [call] = ask("ollama_chat/actor", tools=TOOLS).tool_calls
    assert json.loads(call.function.arguments) == ARGUMENTS, call


def use_instructor() -> None:
    # For this model it asks for any JSON, and describes the schema in the prompt.
    by_json = instructor.from_provider("ollama/clerk", base_url=f"{ADDRESS}/v1")
    assert by_json.create(messages=MESSAGES, response_model=Capital).city == "Rome"

    # Here it requires a call to a tool that has the schema.
    by_tool = instructor.from_openai(openai.OpenAI(base_url=f"{ADDRESS}/v1", api_key="unused"))
    for model in SCRIPTED:
        assert by_tool.create(model=model, messages=MESSAGES, response_model=Trip).country


use_ollama()
use_openai()
use_langchain()
use_litellm()
use_instructor()
