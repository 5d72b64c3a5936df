#!/usr/bin/env python3
"""Time two servers of the Ollama API in turn, on the same models and requests.

    compare_speed.py OUR_ADDRESS THEIR_ADDRESS MODEL...

Prints the median tokens a second by the client's clock, so everything between the socket and the
model counts. Each server is asked for as many threads as this script has processors.
"""
import json
import os
import random
import statistics
import sys
import time
import urllib.request
from typing import NamedTuple

ROUNDS = 9
PROMPT_WORDS = 254
GENERATED_TOKENS = 128
THREADS = len(os.sched_getaffinity(0))

# Each is one token in common vocabularies.
COMMON_WORDS = (
    "the of and to in is that for it as with was on be by at this have from or one had not but "
    "what all"
)
WORDS = COMMON_WORDS.split()


class Speeds(NamedTuple):
    """In tokens a second."""

    prompt: float
    decode: float


def make_prompt(seed: int) -> str:
    # No two prompts start with the same word, so no server has one cached.
    words = [WORDS[seed]] + random.Random(seed).choices(WORDS, k=PROMPT_WORDS - 1)
    # A model will go on counting, and so will not stop early.
    return " ".join(words) + "\n1, 2, 3"


def measure(address: str, model: str, seed: int) -> Speeds:
    options = {
        "num_predict": GENERATED_TOKENS,
        "num_thread": THREADS,
        "temperature": 0,
        "repeat_penalty": 1,
    }
    body = {"model": model, "prompt": make_prompt(seed), "raw": True, "options": options}
    url = f"http://{address}/api/generate"

    started = time.perf_counter()
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        arrivals = [(time.perf_counter(), line) for line in reply]
    first_arrived, _ = arrivals[0]
    last_arrived, last_line = arrivals[-1]

    totals = json.loads(last_line)
    if totals["eval_count"] != GENERATED_TOKENS:
        sys.exit(f"{model} at {address} stopped after {totals['eval_count']} tokens")

    # The first token ends the prompt's time, so it is not counted as decoded.
    return Speeds(
        prompt=totals["prompt_eval_count"] / (first_arrived - started),
        decode=(GENERATED_TOKENS - 1) / (last_arrived - first_arrived),
    )


def medians(rounds: list[Speeds]) -> Speeds:
    return Speeds(
        prompt=statistics.median(speeds.prompt for speeds in rounds),
        decode=statistics.median(speeds.decode for speeds in rounds),
    )


def print_row(model: str, test: str, ours: float, theirs: float) -> None:
    print(f"{model:16}{test:8}{ours:8.0f}{theirs:8.0f}{ours / theirs:8.2f}", flush=True)


def compare(our_address: str, their_address: str, model: str) -> None:
    # The first request loads the model, and is left out.
    measure(our_address, model, seed=0)
    measure(their_address, model, seed=0)

    our_rounds = []
    their_rounds = []
    for seed in range(1, ROUNDS + 1):
        our_rounds.append(measure(our_address, model, seed))
        their_rounds.append(measure(their_address, model, seed))

    ours = medians(our_rounds)
    theirs = medians(their_rounds)
    print_row(model, "prompt", ours.prompt, theirs.prompt)
    print_row(model, "decode", ours.decode, theirs.decode)


def main(our_address: str, their_address: str, *models: str) -> None:
    print(f"{'model':16}{'test':8}{'ours':>8}{'theirs':>8}{'ratio':>8}")
    for model in models:
        compare(our_address, their_address, model)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
