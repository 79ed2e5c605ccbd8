"""Mutations of a protobuf message or of bytes, and what any program that loads must survive."""

from collections import defaultdict
from contextlib import suppress
from copy import deepcopy

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

import fluidnb as fl

_NUMBERS = [0, 1, 2, 3, -1, -2, 64, 65, 10**4, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
_REALS = [0.0, -1.0, 0.5, 2.0, 1e30, np.inf, np.nan]
_TEXTS = ["", "?0", "?inner0", "a b", "<b>&\"'\\\n\0", "é/../#1", "bool", "float16", "complex64"]


def mutated_bytes(chance, content):
    content, place, count = bytearray(content), chance.randrange(len(content)), chance.randint(1, 8)
    match chance.randrange(6):
        case 0:
            del content[place : place + count]
        case 1:
            content[place:place] = chance.randbytes(count)
        case 2:
            start = chance.randrange(len(content))
            content[place : place + count] = content[start : start + count]
        case _:
            content[place] = chance.choice([chance.randrange(256), content[place] ^ 1, 0, 255])
    return bytes(content)


def mutate(chance, root):
    """Change one field. Each field of the schema is as likely as any other, however rare."""
    holders, texts = defaultdict(list), set()
    todo = [root]
    for message in todo:
        for field, value in message.ListFields():
            holders[field].append(message)
            items = value if hasattr(value, "append") else [value]
            if field.type == Field.TYPE_STRING:
                texts.update(item for item in items if isinstance(item, str))
            elif field.message_type and not field.message_type.GetOptions().map_entry:
                todo += items
    if not holders:
        return
    field = chance.choice([*holders])
    holder, donor = chance.choice(holders[field]), chance.choice(holders[field])
    if chance.random() < 0.15:  # perhaps one that is not set
        field = chance.choice(holder.DESCRIPTOR.fields)
    value, other = getattr(holder, field.name), getattr(donor, field.name)
    with suppress(ValueError, TypeError):  # a number that the field cannot hold
        if chance.random() < 0.1 or hasattr(value, "keys"):
            holder.ClearField(field.name)
        elif hasattr(value, "append"):
            _mutate_list(chance, field, value, other, sorted(texts))
        elif field.message_type:
            value.CopyFrom(deepcopy(other))
        else:
            setattr(holder, field.name, _scalar(chance, field, value, other, sorted(texts)))


def _mutate_list(chance, field, items, others, texts):
    place = chance.randrange(len(items) or 1)
    other = chance.choice(others) if others else None
    if items and chance.random() < 0.3:
        del items[place]
    elif field.message_type:
        items.add() if other is None else items.insert(place, deepcopy(other))
    elif items and chance.random() < 0.7:
        items[place] = _scalar(chance, field, items[place], other, texts)
    else:
        items.append(_scalar(chance, field, 0, other, texts))


def _scalar(chance, field, value, other, texts):
    if field.type == Field.TYPE_STRING:
        return chance.choice([chance.choice(_TEXTS), chance.choice(texts), other])
    if field.type == Field.TYPE_BOOL:
        return not value
    if field.type in (Field.TYPE_DOUBLE, Field.TYPE_FLOAT):
        return chance.choice(_REALS)
    return chance.choice([chance.choice(_NUMBERS), value + 1, value - 1, other])


def uses_of(program, path):
    """Each thing that a user does with a program. It may fail, but only with an `fl.Error`."""
    top = [v for op in program.blocks[0].ops for v in op.outputs]
    forward = [v for v in top if v.op.role == "forward" and v.is_float]
    data = [v for v in program.variables.values() if v.kind == "data"]
    shapes = {v: [3 if isinstance(size, str) else size for size in v.shape] for v in data}
    is_small = all(np.prod([max(n, 1) for n in s], dtype=float) < 1e6 for s in shapes.values())
    feed = {v.name: np.ones(shapes[v], v.dtype) for v in data if is_small}

    def save():
        fl.save(program, path)
        assert len(fl.load(path).variables) == len(program.variables)

    def run(fetches):
        with np.errstate(all="ignore"):
            fl.Executor(backend="numpy").run(program, feed, fetches)

    def differentiate():
        for loss in [*forward[-1:], *[v for v in top if v.is_float][-1:]]:
            run([g for _, g in fl.append_backward(loss.sum()) if g is not None])

    return {
        "print": lambda: str(program),
        "draw": lambda: (program.to_svg(), program.to_dot()),
        "save": save,
        "run": lambda: run(top),
        "differentiate": differentiate,
    }
