"""Bad files, and `fluidnb show`."""

import os
import pickle
import random
import shutil
import struct
from contextlib import suppress

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.cli import main
from fluidnb.importers.paddle import framework_pb2 as pb
from fluidnb.storage import limits
from tests.core.fuzzing import mutate, mutated_bytes, uses_of
from tests.importers.test_paddle_cases import DATA, values

MODEL, PARAMS = DATA / "fit_a_line" / "forward.pdmodel", DATA / "fit_a_line" / "params.pdiparams"


def written(path, content):
    path.write_bytes(content)
    return path


def record(array, dims=None):
    desc = pb.TensorDesc(data_type=6, dims=dims or array.shape).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc + array.tobytes()


def test_every_truncation_is_refused(tmp_path):
    params, model = PARAMS.read_bytes(), MODEL.read_bytes()
    for length in range(len(params)):
        with pytest.raises(fl.FileError, match="short"):
            fl.from_paddle(MODEL, written(tmp_path / "short", params[:length]))
    for length in range(0, pb.ProgramDesc.FromString(model).blocks[0].ByteSize(), 7):
        with pytest.raises(fl.FileError, match="short"):
            fl.from_paddle(written(tmp_path / "short", model[:length]), PARAMS)
    loop = pb.ProgramDesc.FromString((DATA / "while_loop" / "forward.pdmodel").read_bytes())
    del loop.blocks[1]
    with pytest.raises(fl.FileError, match="block 1 is missing"):
        fl.from_paddle(written(tmp_path / "short", loop.SerializeToString()))


def test_wrong_files_are_named_for_what_they_are(tmp_path):
    pickled = written(tmp_path / "a.pdparams", pickle.dumps({"w": 1}))
    for model, params, words in [
        (PARAMS, MODEL, "looks like a parameter file"),
        (MODEL, MODEL, "not a Paddle parameter file"),
        (MODEL, DATA / "lenet" / "params.pdiparams", r"declares `.*` as float64\[1\]"),
        (MODEL, written(tmp_path / "long", PARAMS.read_bytes() + b"\0"), "1 bytes more"),
        (MODEL, pickled, "pickle"),
        (pickled, PARAMS, "pickle"),
        (written(tmp_path / "a.json", b'{"base_code":{}}'), PARAMS, "FLAGS_enable_pir_api=0"),
        (tmp_path / "absent", PARAMS, "No such file"),
        (MODEL, None, "no parameter file"),
        (3, PARAMS, "path"),
    ]:
        with pytest.raises(fl.FileError, match=words):
            fl.from_paddle(model, params)


def one_weight(name, dims):
    message = pb.ProgramDesc()
    weight = message.blocks.add(idx=0, parent_idx=-1).vars.add(name=name, persistable=True)
    weight.type.type = 7
    weight.type.lod_tensor.tensor.CopyFrom(pb.TensorDesc(data_type=6, dims=dims))
    return message.SerializeToString()


def test_sizes_are_checked_before_anything_is_allocated(tmp_path):
    model = written(tmp_path / "model", one_weight("w", [2**20, 2**19]))
    for content in (
        record(np.zeros(4), [2**20, 2**19]),
        struct.pack("<IQQ", 0, 1, 2**62),
        struct.pack("<IQIi", 0, 2**63, 0, 2**31 - 1),
    ):
        with pytest.raises(fl.FileError, match="ends before"):
            fl.from_paddle(model, written(tmp_path / "params", content))


def test_a_folder_with_a_file_for_each_weight(tmp_path):
    shutil.copy(MODEL, tmp_path / "__model__")
    for name, array in (weights := values("fit_a_line", "param")).items():
        written(tmp_path / name, record(array))
    for program in (fl.from_paddle(tmp_path), fl.from_paddle(tmp_path / "__model__", tmp_path)):
        assert all(np.array_equal(program.var(n).value, array) for n, array in weights.items())
    with pytest.raises(fl.FileError, match="leads out"):
        fl.from_paddle(written(tmp_path / "__model__", one_weight("../w", [1])))


@pytest.mark.parametrize("name", ["lenet", "static_rnn_lstm", "cond_true", "while_loop"])
def test_a_mutated_model_gives_a_usable_program_or_an_error(tmp_path, name):
    original, loaded = (DATA / name / "forward.pdmodel").read_bytes(), 0
    for seed in range(16):
        chance, message = random.Random(seed), pb.ProgramDesc.FromString(original)
        for _ in range(3):
            mutate(chance, message)
        content = message.SerializePartialToString()
        path = written(tmp_path / "model", content if seed % 4 else mutated_bytes(chance, content))
        with suppress(fl.FileError):
            uses = uses_of(fl.from_paddle(path, DATA / name / "params.pdiparams"), path)
            loaded += 1
            for use in uses.values():
                with suppress(fl.Error):
                    use()
    assert 0 < loaded < 16


def test_a_model_past_a_limit_is_refused(tmp_path):
    message = pb.ProgramDesc()
    for index in range(40):
        op = message.blocks.add(idx=index, parent_idx=index - 1).ops.add(type="while")
        op.attrs.add(name="sub_block", type=8, block_idx=index + 1)
    path = written(tmp_path / "un modèle", message.SerializeToString())
    with pytest.raises(fl.FileError, match=limits.NESTING.what):
        fl.from_paddle(path)
    message.blocks[0].MergeFromString(b"\x22\x00" * limits.OPS.most)
    with pytest.raises(fl.FileError, match="2,000,000 ops"):
        fl.from_paddle(written(path, message.SerializePartialToString()))
    os.truncate(path, limits.GRAPH_BYTES.most + 1)
    with pytest.raises(fl.FileError, match=limits.GRAPH_BYTES.what):
        fl.from_paddle(path)


@pytest.mark.parametrize(
    ("name", "drawn"), [("lenet", "conv2d"), ("dynamic_rnn", "lod_rank_table")]
)
@pytest.mark.parametrize("suffix", ["svg", "html"])
def test_show_opens_a_pdmodel_without_its_weights(tmp_path, name, drawn, suffix):
    model, output = shutil.copy(DATA / name / "forward.pdmodel", tmp_path), tmp_path / f"a.{suffix}"
    assert main(["show", model, "-o", str(output)]) == 0
    assert drawn in output.read_text()


def test_show_says_how_to_export_from_paddle_3(tmp_path, capsys):
    assert main(["show", str(written(tmp_path / "a.json", b'{"base_code":{}}'))]) == 1
    assert "FLAGS_enable_pir_api=0" in capsys.readouterr().err
