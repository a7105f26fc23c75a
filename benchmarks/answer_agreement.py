"""Measure how often `accuracy` agrees with the GSM8K authors' labels of model-written solutions.

FILE has one JSON object a line: `ground_truth`, and for each model an object with `solution` and `is_correct`.
"""

import argparse
import json
from pathlib import Path

from rlkit.rewards import accuracy

TARGET = 0.998


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    lines = parser.parse_args().file.read_text(encoding="utf-8").splitlines()
    agreed = total = 0
    for number, line in enumerate(lines, start=1):
        row = json.loads(line)
        for model, attempt in row.items():
            if not isinstance(attempt, dict):
                continue
            [reward] = accuracy(completions=[attempt["solution"]], solution=[row["ground_truth"]])
            total += 1
            if reward == float(attempt["is_correct"]):
                agreed += 1
            else:
                print(f"line {number}, {model}: reward {reward} for ...{attempt['solution'][-60:]!r}")
    print(f"{agreed} of {total} labels agree ({agreed / total:.2%}); the target is {TARGET:.1%}")
    return int(agreed / total < TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
