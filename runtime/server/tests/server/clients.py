"""Uses the front at the given address through the ollama and openai packages."""
import sys

import ollama
import openai

address = f"http://{sys.argv[1]}"
question = [{"role": "user", "content": "What is the capital of Italy?"}]
greedy = {"temperature": 0, "num_predict": 20}


def refused(error_type, expected, call, **arguments):
    try:
        call(model="smol", **arguments)
    except error_type as error:
        assert error.status_code == 400 and expected in str(error), error
    else:
        raise AssertionError(f"{arguments} was accepted")


client = ollama.Client(address, trust_env=False)
assert "smol:latest" in [model.model for model in client.list().models]
assert client.show("smol").details.quantization_level == "Q8_0"
whole = client.chat("smol", question, options=greedy)
assert "Rome" in whole.message.content and whole.eval_count > 0, whole
parts = client.chat("smol", question, options=greedy, stream=True)
assert "".join(part.message.content for part in parts) == whole.message.content
first = client.generate("smol", question[0]["content"], options=greedy)
assert first.response == whole.message.content, first
second = client.generate("smol", "And of Spain?", context=first.context, options=greedy)
assert second.context[: len(first.context)] == first.context and "Madrid" in second.response, second
assert [model.model for model in client.ps().models] == ["smol:latest"]
refused(ollama.ResponseError, "format", client.chat, messages=question, format="json")
refused(ollama.ResponseError, "tools", client.chat, messages=question, tools=[{"function": {"name": "f"}}])
refused(ollama.ResponseError, "images", client.generate, prompt="a", images=[b"image"])
refused(ollama.ResponseError, "exceeds the available context", client.generate, prompt="1 " * 5000)

client = openai.OpenAI(base_url=f"{address}/v1", api_key="unused", http_client=openai.DefaultHttpxClient(trust_env=False))
assert "smol:latest" in [model.id for model in client.models.list()]
request = {"model": "smol", "messages": question, "temperature": 0, "max_tokens": 20}
whole = client.chat.completions.create(**request)
assert "Rome" in whole.choices[0].message.content and whole.choices[0].finish_reason == "stop", whole
*parts, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
assert "".join(part.choices[0].delta.content or "" for part in parts) == whole.choices[0].message.content
assert last.usage.total_tokens == whole.usage.total_tokens, last
text = client.completions.create(model="smol", prompt="The capital of France is", temperature=0, max_tokens=1)
assert text.choices[0].text == " Paris", text
create = client.chat.completions.create
refused(openai.BadRequestError, "response_format", create, messages=question, response_format={"type": "json_object"})
