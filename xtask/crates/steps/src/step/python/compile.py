"""compile.py BATCHES JOBS: compiles lists of [source, path in the image, output] to bytecode."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import marshal
import os
import sys

# Python uses such a file without looking at its source, whose time is 0 in an image.
UNCHECKED_HASH = (1).to_bytes(4, "little")


def compile_batch(batch: list[list[str]]) -> None:
    for blob, place, output in batch:
        with open(blob, "rb") as file:
            source = file.read()
        if hashlib.sha256(source).hexdigest() != os.path.basename(blob):
            sys.exit(f"{blob} is damaged: remove it, and run the command again")
        try:
            code = compile(source, place, "exec", dont_inherit=True, optimize=0)
        except (SyntaxError, ValueError, RecursionError):
            # Wheels hold templates, and sources for other versions of Python.
            continue
        with open(output, "wb") as file:
            file.write(importlib.util.MAGIC_NUMBER + UNCHECKED_HASH)
            file.write(importlib.util.source_hash(source))
            file.write(marshal.dumps(code))


def wait_for_one() -> None:
    _, status = os.wait()
    if status != 0:
        sys.exit("compiling bytecode failed")


def main() -> None:
    with open(sys.argv[1], "rb") as file:
        batches = json.load(file)
    jobs = int(sys.argv[2])

    # What marshal writes depends on what the process has compiled before. So each batch starts
    # from the same state, however many run at once and whichever other packages there are.
    running = 0
    for batch in batches:
        if running == jobs:
            wait_for_one()
            running -= 1
        if os.fork() == 0:
            compile_batch(batch)
            os._exit(0)
        running += 1
    for _ in range(running):
        wait_for_one()


main()
