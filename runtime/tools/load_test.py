#!/usr/bin/env python3
"""Measure a server of the Ollama API under many clients, with the server's default sampling.

Each client starts at a random moment, and then sends its requests one after another. No two prompts
share their start. All times are the clients' own, so everything between the socket and the model
counts.
"""
import argparse
import asyncio
import json
import random
import statistics
import time
from typing import Any, NamedTuple

from compare_speed import WORDS

# Random weights seldom pick a token that this allows, so nearly every token takes a mask.
RECORDS = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 80},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["captain", "mate", "cook"]},
            "aboard": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "aboard"],
    },
}

# Nearly every token is allowed here, so few take a mask.
TEXT = {"type": "string", "minLength": 20_000}

# With either, an answer goes on until its limit.
SCHEMAS = {"records": RECORDS, "text": TEXT}


class Answer(NamedTuple):
    sent: float
    first_token: float
    ended: float
    prompt_tokens: int
    generated_tokens: int


def make_request(settings: argparse.Namespace, chance: random.Random) -> dict[str, Any]:
    return {
        "model": settings.model,
        "prompt": " ".join(chance.choices(WORDS, k=settings.prompt_words)),
        "raw": True,
        "format": SCHEMAS.get(settings.schema),
        "options": {"num_predict": settings.tokens},
    }


async def ask(address: str, request: dict[str, Any]) -> Answer:
    host, port = address.rsplit(":", 1)
    body = json.dumps(request).encode()
    sent = time.perf_counter()
    reader, writer = await asyncio.open_connection(host, port)
    # An answer to HTTP/1.0 is not cut into chunks, and ends when the connection does.
    writer.write(b"POST /api/generate HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body) + body)

    await reader.readuntil(b"\r\n\r\n")
    first_line = await reader.readline()
    first_token = time.perf_counter()
    lines = (first_line + await reader.read()).splitlines()
    ended = time.perf_counter()
    writer.close()

    last = json.loads(lines[-1])
    if "error" in last:
        raise SystemExit(last["error"])
    return Answer(sent, first_token, ended, last["prompt_eval_count"], last["eval_count"])


async def run_client(settings: argparse.Namespace, number: int) -> list[Answer]:
    chance = random.Random(f"{settings.seed} {number}")
    await asyncio.sleep(chance.uniform(0, settings.spread))
    return [
        await ask(settings.address, make_request(settings, chance))
        for _ in range(settings.requests)
    ]


async def measure(settings: argparse.Namespace) -> list[Answer]:
    # This request loads the model, and is left out.
    await ask(settings.address, make_request(settings, random.Random()))
    clients = [run_client(settings, number) for number in range(settings.clients)]
    return [answer for answers in await asyncio.gather(*clients) for answer in answers]


def report(answers: list[Answer]) -> None:
    seconds = max(it.ended for it in answers) - min(it.sent for it in answers)
    generated = sum(it.generated_tokens for it in answers)
    read = sum(it.prompt_tokens for it in answers)
    waits = sorted(1000 * (it.first_token - it.sent) for it in answers)
    # The first token ends the prompt's time, so it is not counted as decoded.
    speeds = [(it.generated_tokens - 1) / (it.ended - it.first_token) for it in answers]

    print(f"{len(answers)} requests in {seconds:.2f} s: {read} tokens read, {generated} generated")
    print(f"  generated a second, in all: {generated / seconds:.0f}")
    print(f"  read and generated a second, in all: {(read + generated) / seconds:.0f}")
    print(f"  decoded a second for one client, median: {statistics.median(speeds):.1f}")
    print(f"  ms to the first token, median: {statistics.median(waits):.0f}", end="")
    print(f", 95th percentile: {waits[len(waits) * 95 // 100]:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="HOST:PORT")
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=4, help="for each client")
    parser.add_argument("--prompt-words", type=int, default=511, help="each is about a token")
    parser.add_argument("--tokens", type=int, default=128, help="to generate for each request")
    parser.add_argument("--spread", type=float, default=0.5, help="seconds in which clients start")
    parser.add_argument("--schema", choices=SCHEMAS, help="hold answers to this JSON schema")
    parser.add_argument("--seed", type=int, default=0, help="change it for new prompts")
    report(asyncio.run(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
