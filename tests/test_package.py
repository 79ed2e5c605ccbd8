import subprocess
import sys


def test_the_core_loads_and_runs_with_only_numpy_and_protobuf():
    code = """
import sys
before = set(sys.modules)
import fluidnb as fl
with fl.Program() as program:
    loss = fl.sum(fl.tanh(fl.parameter("w", (3,))))
fl.Executor().run(program, {}, [fl.optimizer.SGD().minimize(loss)])
fl.check_gradients(loss).raise_if_failed()
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(name for name in loaded - sys.stdlib_module_names if "cython" not in name))
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", "fluidnb"} <= set(loaded) <= {"numpy", "fluidnb", "google"}
