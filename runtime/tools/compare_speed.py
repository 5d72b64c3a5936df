#!/usr/bin/env python3
"""Time two servers of the Ollama API in turn, on the same models and requests.

    compare_speed.py OUR_ADDRESS THEIR_ADDRESS MODEL...

Prints the median tokens a second by the client's clock, so everything between the socket and the model counts.
"""
import json
import random
import statistics
import sys
import time
import urllib.request

ROUNDS, PROMPT_WORDS, GENERATED, THREADS = 9, 254, 128, 2
# Each is one token in common vocabularies.
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but what all".split()


def speeds(address: str, model: str, seed: int) -> tuple[float, float]:
    # No two prompts start alike, so no server has one cached. A list of numbers keeps the answer going.
    words = [WORDS[seed]] + random.Random(seed).choices(WORDS, k=PROMPT_WORDS - 1)
    options = {"num_predict": GENERATED, "num_thread": THREADS, "temperature": 0, "repeat_penalty": 1}
    body = {"model": model, "prompt": " ".join(words) + "\n1, 2, 3", "raw": True, "options": options}
    started = time.perf_counter()
    with urllib.request.urlopen(f"http://{address}/api/generate", json.dumps(body).encode()) as reply:
        lines = [(time.perf_counter(), line) for line in reply]
    first, last, totals = lines[0][0], lines[-1][0], json.loads(lines[-1][1])
    if totals["eval_count"] != GENERATED:
        sys.exit(f"{model} at {address} stopped after {totals['eval_count']} tokens")
    return totals["prompt_eval_count"] / (first - started), (GENERATED - 1) / (last - first)


def main(ours: str, theirs: str, *models: str) -> None:
    print(f"{'model':16}{'test':8}{'ours':>8}{'theirs':>8}{'ratio':>8}")
    for model in models:
        # The first round loads the model and is left out.
        rounds = [[speeds(address, model, seed) for address in (ours, theirs)] for seed in range(ROUNDS + 1)][1:]
        for index, test in enumerate(["prompt", "decode"]):
            our, their = (statistics.median(round[side][index] for round in rounds) for side in (0, 1))
            print(f"{model:16}{test:8}{our:8.0f}{their:8.0f}{our / their:8.2f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
