import argparse
import importlib

PARTS = ("faults", "liars", "soak", "fuzz", "networks", "routers", "load")

parser = argparse.ArgumentParser(
    prog="scripts/stress.sh", description="Long runs that try to break the swarm."
)
parser.add_argument("part", choices=PARTS, help="`networks` and `routers` need root")
parser.add_argument(
    "amount", nargs="?", type=int, help="schedules, seeds, versions, seconds a parser, or one case by number"
)
options = parser.parse_args()
importlib.import_module(f"tests.stress.{options.part}").report(*filter(None, [options.amount]))
