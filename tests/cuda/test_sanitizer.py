"""The agreement tests again, under NVIDIA's checker of memory accesses and shared-memory races."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_FOLDER = Path(__file__).parent
# Without the pool, each array is an allocation of its own, whose ends the checker knows.
_MAIN = (
    "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
)


@pytest.mark.gpu
@pytest.mark.parametrize(("tool", "tests"), [("memcheck", "test_batch"), ("racecheck", "book")])
def test_under_compute_sanitizer(card, tool, tests):
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        pytest.skip("compute-sanitizer, from the CUDA toolkit, is not on the PATH")
    command = [program, "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    command += [sys.executable, "-c", _MAIN, "-q", "-m", "gpu", "-k", tests]
    done = subprocess.run(
        [*command, _FOLDER / "test_agreement.py"],
        capture_output=True,
        text=True,
        cwd=_FOLDER.parents[1],
    )
    assert done.returncode == 0 and " passed" in done.stdout, (done.stdout + done.stderr)[-4000:]
