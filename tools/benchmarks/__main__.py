"""Run one benchmark: python -m tools.benchmarks NAME [ARGUMENTS]. Without a name, list them."""

import ast
import runpy
import sys
from pathlib import Path


def list_benchmarks():
    """Return the first docstring line of each module that runs as a script, by module name."""
    summaries = {}
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8")
        if 'if __name__ == "__main__":' in source:
            summaries[path.stem] = ast.get_docstring(ast.parse(source)).splitlines()[0]
    return summaries


def main():
    summaries = list_benchmarks()
    if len(sys.argv) < 2 or sys.argv[1] not in summaries:
        sys.exit("\n".join([__doc__, "", *(f"{name:20}{summary}" for name, summary in summaries.items())]))
    runpy.run_module(f"tools.benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
