"""Runs qcc on randomly damaged copies of real model files, and reports each panic, hang or kill."""

import argparse
import collections
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MEMORY_BYTES = 2 << 30
SECONDS = 10
EDGE_VALUES = [0, 1, 255, 1 << 15, 1 << 24, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]


def damaged(whole: bytes, rng: random.Random) -> bytes:
    data = bytearray(whole)

    def place() -> int:
        # Most of a file is weights; what describes them lies near its ends.
        reach = rng.randrange(min(len(data), rng.choice([1 << 10, 1 << 14, 1 << 17, len(data)])))
        return rng.choice([reach, len(data) - 1 - reach])

    kind = rng.randrange(10)
    if kind == 0:
        del data[place() :]
    elif kind == 1:
        at = place()
        data[at : at + rng.randrange(64)] = rng.randbytes(rng.randrange(64))
    elif kind < 5:
        at = place() // 4 * 4
        data[at : at + 4] = rng.choice(EDGE_VALUES).to_bytes(4, "little")
    else:
        for _ in range(rng.choice([1, 1, 2, 8])):
            data[place()] = rng.randrange(256)
    return bytes(data)


def limit() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


def outcome(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, timeout=SECONDS, preexec_fn=limit, check=False)
    except subprocess.TimeoutExpired:
        return "hang"
    said = " ".join(done.stderr.decode(errors="replace").split())[:200]
    return {0: "ran", 1: "refused"}.get(done.returncode, f"exit {done.returncode}: {said}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qcc", help="the binary")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    findings = Path(__file__).with_name("findings")
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(args.count):
            model = args.models[index % len(args.models)]
            copy = Path(scratch, f"{args.seed}-{index}-{model.name}")
            copy.write_bytes(damaged(model.read_bytes(), random.Random(f"{args.seed} {index}")))
            result = outcome([args.qcc, "bench", str(copy), "--seconds", "0.001", "--threads", "1"])
            if result not in ("ran", "refused"):
                findings.mkdir(exist_ok=True)
                (findings / copy.name).write_bytes(copy.read_bytes())
                print(f"{copy.name}: {result}", flush=True)
                result = "failed"
            counts[result] += 1
            copy.unlink()
    print(f"{counts['ran']} ran, {counts['refused']} refused, {counts['failed']} panicked, hung or were killed")
    return min(counts["failed"], 1)


if __name__ == "__main__":
    sys.exit(main())
