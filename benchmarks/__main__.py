"""`python -m benchmarks [NAME]` runs one benchmark, or all. Each is a module with a `main()`."""

import importlib
import sys

NAMES = (
    "node",
    "faults",
    "repair",
    "jobs",
    "sharing",
    "image",
    "pool",
    "offload",
    "dispatch",
    "status",
    "plan",
    "scale",
    "live",
)

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        print(f"there is no benchmark {name!r}; choose from {', '.join(NAMES)}", file=sys.stderr)
        sys.exit(2)
    importlib.import_module(f"benchmarks.{name}").main()
