"""Attributes that the reference cases do not reach, on one-op programs, against PyTorch."""

# ruff: noqa: E501  (one row of the table on each line)

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.importers.paddle import framework_pb2 as pb
from tests.importers.support import torch

F = torch.nn.functional
RANDOM = np.random.default_rng(0)
X, IMAGE, FILTER = (RANDOM.normal(size=s) for s in [(2, 3, 4), (2, 4, 7, 6), (6, 2, 3, 2)])
LABELS, SOFT = np.array([[[0, 2, 1, 1]], [[2, 0, 1, 0]]]), RANDOM.dirichlet([1] * 4, (2, 3))
IDS = LABELS.reshape(8, 1)
FIELDS = {bool: (6, "b"), int: (0, "i"), float: (15, "float64"), str: (2, "s"), list: (3, "ints")}


def one_op(path, type, inputs, attrs, output="Out", count=1):
    """Axis 0 of the first input is declared as varying."""
    message, feed = pb.ProgramDesc(), {}
    block = message.blocks.add(idx=0, parent_idx=-1)
    op = block.ops.add(type=type)

    def declare(name, dims=(), is_float=True):
        tensor = pb.TensorDesc(data_type=6 if is_float else 3, dims=dims)
        block.vars.add(name=name, type=pb.VarType(type=7, lod_tensor={"tensor": tensor}))
        return name

    for slot, arrays in inputs.items():
        names = op.inputs.add(parameter=slot).arguments
        for array in arrays if isinstance(arrays, list) else [arrays]:
            dims = array.shape if feed else (-1, *array.shape[1:])
            names.append(declare(f"in{len(feed)}", dims, array.dtype.kind == "f"))
            feed[names[-1]] = array
    op.outputs.add(parameter=output, arguments=[declare(f"out{i}") for i in range(count)])
    for name, value in attrs.items():
        code, field = FIELDS[value.__class__]
        op.attrs.add(name=name, type=code, **{field: value})
    path.write_bytes(message.SerializeToString())
    return fl.Executor().run(fl.from_paddle(path), feed, [f"out{count - 1}"])[0]


def conv(expected, **attrs):
    return "conv2d", {"Input": IMAGE, "Filter": FILTER}, {"groups": 2} | attrs, expected, "Output"


def pool(kind, expected, **attrs):
    settings = {"pooling_type": kind, "ksize": [3, 3], "strides": [2, 2]} | attrs
    return "pool2d", {"X": IMAGE}, settings, expected


def xent(labels, expected, **attrs):
    return "softmax_with_cross_entropy", {"Logits": X, "Label": labels}, attrs, expected, "Loss"


TABLE = [
    ("mul", {"X": X, "Y": X.T}, {"y_num_col_dims": 2}, lambda x, y: x.view(2, 12) @ y.reshape(12, 2)),
    ("matmul_v2", {"X": X, "Y": X[0].T}, {"trans_y": True, "trans_x": True}, lambda x, y: x.mT @ y.T),
    ("elementwise_sub", {"X": X, "Y": X[0, :, :1]}, {"axis": 1}, lambda x, y: x - y),
    ("elementwise_mul", {"X": X[:, 0, 0], "Y": X}, {"axis": 0}, lambda x, y: x.view(2, 1, 1) * y),
    ("reduce_sum", {"X": X}, {"dim": [0, -1], "keep_dim": True}, lambda x: x.sum((0, 2), True)),
    ("reduce_mean", {"X": X}, {"dim": []}, lambda x: x.mean()),
    ("scale", {"X": X}, {"scale": 2.0, "bias": 1.0, "bias_after_scale": False}, lambda x: 2 * x + 2),
    ("increment", {"X": IDS}, {"step": 2.0}, lambda x: x + 2),
    ("cast", {"X": X}, {"out_dtype": 2}, lambda x: x.int()),
    ("fill_constant", {}, {"shape": [2], "dtype": 3, "str_value": str(2**60 + 1)}, lambda: torch.full((2,), 2**60 + 1)),
    ("fill_any_like", {"X": X}, {"value": 3.0, "dtype": -1}, lambda x: torch.full_like(x, 3)),
    ("fill_zeros_like", {"X": IDS}, {}, torch.zeros_like),
    ("concat", {"X": [X, X]}, {"axis": -2}, lambda a, b: torch.cat([a, b], 1)),
    ("split", {"X": X}, {"axis": 2, "sections": [1, -1, 2]}, lambda x: x[..., 2:], "Out", 3),
    ("reshape2", {"X": X}, {"shape": [-1, 0, 2]}, lambda x: x.view(4, 3, 2)),
    ("flatten_contiguous_range", {"X": X}, {"start_axis": 0, "stop_axis": -2}, lambda x: x.view(6, 4)),
    ("softmax", {"X": X}, {"axis": 1}, lambda x: x.softmax(1)),
    ("gelu", {"X": X}, {"approximate": True}, lambda x: F.gelu(x, approximate="tanh")),
    ("hard_swish", {"X": 3 * X}, {}, F.hardswish),
    ("softplus", {"X": X}, {"beta": 2.0, "threshold": 1.0}, lambda x: F.softplus(x, 2, 1)),
    ("lookup_table", {"W": X[0], "Ids": IDS}, {"padding_idx": 1}, lambda w, i: w[i[:, 0]] * (i != 1)),
    ("cross_entropy2", {"X": SOFT[0], "Label": IDS[:3]}, {"ignore_index": 2}, lambda p, i: -p.gather(1, i).log() * (i != 2), "Y"),
    xent(LABELS, lambda x, y: F.cross_entropy(x, y[:, 0], reduction="none", ignore_index=1)[:, None], axis=1, ignore_index=1),
    xent(SOFT, lambda x, y: -(y * x.log_softmax(2)).sum(2, True), soft_label=True),
    ("layer_norm", {"X": X, "Scale": X[0].ravel()}, {}, lambda x, s: F.layer_norm(x, (3, 4), s.view(3, 4)), "Y"),
    ("dropout", {"X": X}, {"is_test": True, "dropout_implementation": "upscale_in_train"}, lambda x: x),
    ("select_output", {"X": X, "Mask": np.array([1])}, {}, lambda x, mask: x, "Out", 2),
    conv(lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2), strides=[2, 1], paddings=[1, 2], dilations=[1, 2]),
    conv(lambda x, w: F.conv2d(F.pad(x, (2, 3, 0, 1)), w, groups=2), paddings=[0, 1, 2, 3]),
    conv(lambda x, w: F.conv2d(F.pad(x, (0, 1, 1, 1)), w, groups=2), padding_algorithm="SAME"),
    pool("max", lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), paddings=[1, 1], ceil_mode=True),
    pool("avg", lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), paddings=[1, 1], ceil_mode=True),
    pool("avg", lambda x: F.avg_pool2d(x, 3, 2, 1), paddings=[1, 1], exclusive=False),
    pool("avg", lambda x: F.adaptive_avg_pool2d(x, (3, 4)), ksize=[3, 4], adaptive=True),
    pool("max", lambda x: F.adaptive_max_pool2d(x, 3), adaptive=True),
    pool("avg", lambda x: x.mean((2, 3), True), global_pooling=True),
]  # fmt: skip


@pytest.mark.parametrize("row", TABLE, ids=[row[0] for row in TABLE])
def test_an_op_matches_its_definition(tmp_path, row):
    type, inputs, attrs, expected, *output = row
    arrays = [a for each in inputs.values() for a in (each if isinstance(each, list) else [each])]
    found = one_op(tmp_path / "model", type, inputs, attrs, *output)
    wanted = expected(*map(torch.tensor, arrays)).numpy()
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-12, strict=True)


def test_an_input_that_a_rule_would_ignore_is_unsupported(tmp_path):
    inputs = {"X": X, "ShapeTensor": np.array([24])}
    with pytest.raises(fl.RunError, match="reshape2: it takes `ShapeTensor`"):
        one_op(tmp_path / "model", "reshape2", inputs, {"shape": [-1, 12]})
