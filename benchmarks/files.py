"""Saving and loading, by ops and by bytes, beside PyTorch; and reading a Paddle model."""

import struct
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np

import fluidnb as fl
from benchmarks.harness import duration, peer, print_table, side_by_side
from fluidnb.importers.paddle import framework_pb2 as pb

SIZES = [(10, 32), (100, 32), (1000, 32), (10, 512), (100, 512)]  # (layers, width)


def peak(function):
    tracemalloc.start()
    function()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{most / 1e6:.3g} MB"


def ours(layers, width):
    with fl.Program() as program:
        h = fl.data("x", (4, width))
        for i in range(layers):
            h = fl.tanh(h @ fl.parameter(f"w{i}", (width, width)))
    return program


def peers(torch, layers, width, folder):
    """Save and load, for torch.export (a graph with weights) and torch.save (the weights alone)."""
    nn, exported, weights = torch.nn, folder / "model.pt2", folder / "model.pt"
    model = nn.Sequential(
        *(m for _ in range(layers) for m in (nn.Linear(width, width, bias=False), nn.Tanh()))
    )
    graph, state = torch.export.export(model, (torch.ones(4, width),)), model.state_dict()
    saves = [lambda: torch.export.save(graph, exported), lambda: torch.save(state, weights)]
    return saves, [lambda: torch.export.load(exported), lambda: torch.load(weights)]


def saving(layers, width, folder):
    program, path, torch = ours(layers, width), folder / "model.fluidnb", peer("torch")
    saves, loads = peers(torch, layers, width, folder) if torch else ([], [])
    for name, own, others in (
        ("save", lambda: fl.save(program, path), saves),
        ("load", lambda: fl.load(path), loads),
    ):
        times = [*side_by_side(own, *others, rounds=1), None, None][:3]
        size = f"{path.stat().st_size / 1e6:.3g} MB"
        yield name, f"{2 * layers:,}", size, *map(duration, times), peak(own)


def write_paddle(layers, width, model, params):
    message = pb.ProgramDesc()
    block = message.blocks.add(idx=0, parent_idx=-1)

    def declare(name, *dims, persistable=False):
        tensor = pb.TensorDesc(data_type=5, dims=dims)
        type = pb.VarType(type=7, lod_tensor={"tensor": tensor})
        block.vars.add(name=name, type=type, persistable=persistable)
        return name

    def add(type, **inputs):
        op = block.ops.add(type=type)
        for slot, name in inputs.items():
            op.inputs.add(parameter=slot, arguments=[name])
        result = declare(f"h{len(block.ops)}", -1, width)
        op.outputs.add(parameter="Out", arguments=[result])
        return result

    h = declare("x", -1, width)
    for i in range(layers):
        h = add("tanh", X=add("matmul_v2", X=h, Y=declare(f"w{i}", width, width, persistable=True)))
    model.write_bytes(message.SerializeToString())
    desc = pb.TensorDesc(data_type=5, dims=(width, width)).SerializeToString()
    weight = struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc + np.ones(width**2, "<f4").tobytes()
    params.write_bytes(weight * layers)


def importing(layers, width, folder):
    model, params = folder / "model.pdmodel", folder / "model.pdiparams"
    write_paddle(layers, width, model, params)
    (seconds,) = side_by_side(lambda: fl.from_paddle(model))
    size = f"{params.stat().st_size / 1e6:.3g} MB"
    return f"{2 * layers:,}", size, duration(seconds), peak(lambda: fl.from_paddle(model))


def main():
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        print_table(
            "Saving and loading an MLP",
            ["Call", "Ops", "File", "fluidnb", "torch.export", "Weights alone", "Our peak"],
            (row for size in SIZES for row in saving(*size, folder)),
        )
        rows = (importing(*size, folder) for size in SIZES)
        print_table("Reading a Paddle MLP", ["Ops", "Weights", "`from_paddle`", "Peak"], rows)
