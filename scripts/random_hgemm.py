"""Prints tasks/hgemm.yaml with shapes drawn at random, evenly on a log scale from 64 to 16384.

python scripts/random_hgemm.py > hgemm_random.yaml       24 shapes in multiples of 64
python scripts/random_hgemm.py --odd > hgemm_odd.yaml    6 shapes of odd sizes
"""

import argparse
import random
from pathlib import Path

import yaml

SEED = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--odd", action="store_true")
    odd, rng = parser.parse_args().odd, random.Random(SEED)

    def size() -> int:
        drawn = 64 * 2 ** rng.uniform(0, 8)
        return int(drawn) | 1 if odd else 64 * round(drawn / 64)

    shapes = [{name: size() for name in "MNK"} for _ in range(6 if odd else 24)]
    task = yaml.safe_load((Path(__file__).parent.parent / "tasks" / "hgemm.yaml").read_text())
    del task["baseline"]
    task["name"] = "hgemm_odd" if odd else "hgemm_random"
    task["shapes"] = {"x".join(map(str, shape.values())): shape for shape in shapes}
    print(yaml.safe_dump(task, sort_keys=False, default_flow_style=None), end="")


if __name__ == "__main__":
    main()
