"""Uses the front at the given address through the ollama and openai packages."""
import sys
from functools import partial

import ollama
import openai

ADDRESS = f"http://{sys.argv[1]}"
QUESTION = "What is the capital of Italy?"
MESSAGES = [{"role": "user", "content": QUESTION}]


def assert_refused(error_type, cause, call, **arguments):
    try:
        call(model="smol", **arguments)
    except error_type as error:
        assert error.status_code == 400, error
        assert cause in str(error), error
    else:
        raise AssertionError(f"{arguments} was accepted")


def use_ollama():
    client = ollama.Client(ADDRESS, trust_env=False)
    assert "smol:latest" in [model.model for model in client.list().models]
    assert client.show("smol").details.quantization_level == "Q8_0"

    greedy = {"temperature": 0, "num_predict": 20}
    whole = client.chat("smol", MESSAGES, options=greedy)
    assert "Rome" in whole.message.content, whole
    assert whole.eval_count > 0, whole
    parts = client.chat("smol", MESSAGES, options=greedy, stream=True)
    assert "".join(part.message.content for part in parts) == whole.message.content

    first = client.generate("smol", QUESTION, options=greedy)
    assert first.response == whole.message.content, first
    second = client.generate("smol", "And of Spain?", context=first.context, options=greedy)
    assert second.context[: len(first.context)] == first.context, second
    assert "Madrid" in second.response, second
    assert [model.model for model in client.ps().models] == ["smol:latest"]

    refused = partial(assert_refused, ollama.ResponseError)
    refused("format", client.chat, messages=MESSAGES, format="json")
    refused("tools", client.chat, messages=MESSAGES, tools=[{"function": {"name": "f"}}])
    refused("images", client.generate, prompt="a", images=[b"image"])
    refused("exceeds the available context", client.generate, prompt="1 " * 5000)


def use_openai():
    without_proxy = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{ADDRESS}/v1", api_key="unused", http_client=without_proxy)
    assert "smol:latest" in [model.id for model in client.models.list()]

    chat = client.chat.completions.create
    request = {"model": "smol", "messages": MESSAGES, "temperature": 0, "max_tokens": 20}
    whole = chat(**request)
    answer = whole.choices[0].message.content
    assert "Rome" in answer, whole
    assert whole.choices[0].finish_reason == "stop", whole

    *parts, last = chat(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(part.choices[0].delta.content or "" for part in parts) == answer
    assert last.usage.total_tokens == whole.usage.total_tokens, last

    prompt = "The capital of France is"
    text = client.completions.create(model="smol", prompt=prompt, temperature=0, max_tokens=1)
    assert text.choices[0].text == " Paris", text

    refused = partial(assert_refused, openai.BadRequestError)
    refused("response_format", chat, messages=MESSAGES, response_format={"type": "json_object"})


use_ollama()
use_openai()
