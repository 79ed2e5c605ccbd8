"""Failed saves, and files that are damaged, invalid or too large."""

import hashlib
import os
import random
import stat
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import fluidnb as fl
from fluidnb.storage import files, limits, load, program_pb2, save
from tests.core import version_1
from tests.core.fuzzing import mutate, mutated_bytes, uses_of
from tests.core.support import peak_bytes, refused

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, limits and pipes")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mon modèle 模型.fluidnb"


SAVE_PAST_A_LIMIT = """
import resource, signal, sys
import fluidnb as fl

with fl.Program() as program:
    fl.parameter("w", (1000, 100))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
fl.save(program, sys.argv[1])
"""


@posix_only
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_full_disk_or_a_kill_in_mid_write_leaves_the_earlier_file(program, path, is_killed):
    fl.parameter("w", value=1.0)
    save(program, path)
    command = [sys.executable, "-c", SAVE_PAST_A_LIMIT, path, "SIG_DFL" if is_killed else "SIG_IGN"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert load(path).var("w").value == 1
    litter = [other.stat().st_size for other in path.parent.iterdir() if other != path]
    if is_killed:
        assert ended.returncode < 0 and litter == [100_000]
    else:
        assert "FileError: Cannot save" in ended.stderr and not litter


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(program, path, monkeypatch, step, failure):
    def fail(*arguments):
        raise failure

    w = fl.parameter("w", value=1.0)
    save(program, path)
    w.value = 2
    with monkeypatch.context() as patch, pytest.raises((fl.FileError, KeyboardInterrupt)):
        patch.setattr(os, step, fail)
        save(program, path)
    assert load(path).var("w").value == 1
    assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_permissions_and_links(program, path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    save(program, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    fl.parameter("w", ())
    save(program, str(link))
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert len(load(path).parameters) == 1


def test_any_damage_is_an_error(program, path):
    fl.tanh(fl.parameter("w", (2,)))
    save(program, path)
    good = path.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in range(len(good))]
    for content in [*flipped, *(good[:end] for end in range(len(good))), good + b"\0", good * 2]:
        path.write_bytes(content)
        with refused(path.name, "damaged" if content[:8] == files.MAGIC else "not a fluidnb"):
            load(path)
    for missing in (path.with_name("absent"), path.parent):
        with refused("Cannot read"):
            load(missing)


def opened(path):
    content = path.read_bytes()
    end = files.HEADER.size + files.HEADER.unpack_from(content)[2]
    return program_pb2.Program.FromString(content[files.HEADER.size : end]), content[end:-32]


def seal(path, message, arrays, version=1):
    """Write a file whose checksum is right, whatever it holds."""
    message = message if isinstance(message, bytes) else message.SerializeToString()
    content = files.HEADER.pack(files.MAGIC, version, len(message)) + message + arrays
    path.write_bytes(content + hashlib.sha256(content).digest())


def test_a_newer_version_is_refused(path):
    seal(path, b"whatever it may hold", b"", version=2)
    with refused("version 2", "Upgrade"):
        load(path)


def find(message, name):
    return next(op for op in message.graph.block.ops if op.type.name == name)


def attr(op, name):
    return next(a.value for a in op.attrs if a.name == name)


def nest_deeply(message):
    block, loop = message.graph.block, find(message, "cond").type
    for _ in range(17):
        block = block.ops.add(type=loop).blocks.add()


def shift(numbers, place, by):
    numbers[place] += by


def enlarge(message):
    size = message.sizes[message.types[message.arrays[0]].shape[0]]
    size.number = 10**15


EDITS = {
    "before defining it": lambda m: shift(find(m, "mean").inputs, 0, 10**6),
    "only inside its own block": lambda m: find(m, "cond").inputs.append(
        find(m, "recurrent").blocks[0].outputs[0]
    ),
    "names one variable": lambda m: setattr(m.graph.declared[1], "name", "x"),
    "lacks: `mystery`": lambda m: setattr(find(m, "mean").type, "name", "mystery"),
    "2 input(s)": lambda m: find(m, "mean").inputs.append(0),
    "surprise": lambda m: find(m, "mean").attrs.add(name="surprise"),
    "`rate` is of the kind": lambda m: setattr(attr(find(m, "dropout"), "rate"), "text", "1"),
    "`reverse` is of the kind": lambda m: setattr(
        attr(find(m, "recurrent"), "reverse"), "text", "x"
    ),
    "a state keeps its type": lambda m: setattr(attr(find(m, "recurrent"), "states"), "integer", 2),
    "not float64[batch, 3]": lambda m: setattr(attr(find(m, "mean"), "axis"), "integer", 1),
    "two branches": lambda m: find(m, "cond").attrs.add(name="length"),
    "lists what it captures": lambda m: find(m, "cond").inputs.pop(),
    "only grad ops have a body": lambda m: setattr(find(m, "mean"), "body", 0),
    "the arrays fit in the file": enlarge,
    "'object' is not a numeric dtype": lambda m: setattr(m.types[0], "dtype", "object"),
}


@pytest.mark.parametrize("problem", EDITS)
def test_an_invalid_graph_is_refused(path, problem):
    message, arrays = opened(version_1.PATH)
    EDITS[problem](message)
    seal(path, message, arrays)
    with refused(problem):
        load(path)


def many_ops(message):
    message.graph.block.MergeFromString(b"\x1a\x00" * limits.OPS.most)


def long_sum(message):
    message.sizes.add(name="n")
    message.sizes.add(sum={"sizes": [len(message.sizes) - 1] * 10**5})


@pytest.mark.parametrize(
    ("limit", "edit"),
    [
        (limits.OPS, many_ops),
        (limits.NESTING, nest_deeply),
        (limits.ORDER, lambda m: setattr(find(m, "mean").type, "order", 2**31)),
        (limits.FORMULA_WORK, long_sum),
    ],
)
def test_a_graph_past_a_limit_is_refused(path, limit, edit):
    message, arrays = opened(version_1.PATH)
    edit(message)
    seal(path, message, arrays)
    with refused(f"limit of {limit.most:,} {limit.what}"):
        load(path)


@posix_only
@pytest.mark.parametrize("limit", [limits.FILE_BYTES, limits.GRAPH_BYTES])
def test_a_file_past_a_limit_is_refused_unread(path, limit):
    def attempt():
        with refused(limit.what):
            load(path)

    path.write_bytes(files.HEADER.pack(files.MAGIC, 1, limit.most + 1))
    os.truncate(path, limit.most + 100)  # a hole, which takes no room
    assert peak_bytes(attempt) < 10**6


@posix_only
def test_a_pipe_is_refused_without_waiting(program, path):
    os.mkfifo(path)
    for call in (load, fl.from_paddle, lambda path: save(program, path)):
        with refused("not a file"):
            call(path)


@pytest.mark.parametrize("name", ["FILE_BYTES", "GRAPH_BYTES", "OPS", "ORDER", "NESTING"])
def test_save_refuses_what_load_would(path, monkeypatch, name):
    path.write_bytes(b"earlier")
    program = version_1.build()
    monkeypatch.setattr(limits, name, getattr(limits, name)._replace(most=0))
    with refused("would not load again", "limit of 0"):
        save(program, path)
    assert path.read_bytes() == b"earlier"


def test_save_refuses_an_attribute_that_nests_too_deep_to_read(program, path):
    @fl.op(shape=lambda x, nest: x.shape)
    def holder(xp, x, *, nest):
        return x

    nest = ()
    for _ in range(60):
        nest = (nest,)
    holder(fl.data("x", ()), nest=nest)
    with refused("cannot be saved"):
        save(program, path)
    assert not path.exists()


def test_weights_are_not_copied_on_the_way(program, path):
    size = fl.parameter("w", value=np.ones(10**6)).value.nbytes
    assert peak_bytes(lambda: save(program, path)) < 0.1 * size
    assert peak_bytes(lambda: load(path)) < 1.1 * size


def test_a_mutated_file_gives_a_usable_program_or_an_error(path):
    loaded = 0
    for seed in range(100):
        chance = random.Random(seed)
        message, arrays = opened(version_1.PATH)
        if seed % 4:
            mutate(chance, message)
        else:
            message = mutated_bytes(chance, message.SerializeToString())
        seal(path, message, arrays)
        with suppress(fl.FileError):
            uses = uses_of(load(path), path)
            loaded += 1
            for use in uses.values():
                with suppress(fl.Error):
                    use()
    assert 10 < loaded < 90
