"""Runs each named benchmark, or all of them, in a process of its own."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import benchmarks


def main():
    folder = Path(benchmarks.__file__).parent
    modules = [m.name for m in pkgutil.iter_modules([str(folder)]) if not m.ispkg]
    known = [name for name in modules if name not in ("__main__", "harness")]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"No benchmark {', '.join(sorted(unknown))}. There are: {', '.join(known)}.")
    for name in sys.argv[1:] or known:
        code = f"from benchmarks.{name} import main; main()"
        subprocess.run([sys.executable, "-c", code], cwd=folder.parent, check=True)


main()
