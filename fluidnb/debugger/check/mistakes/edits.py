"""The small edits to try on a rule, likeliest first, each with the name of its mistake."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from fluidnb import ops
from fluidnb.debugger.check.mistakes.trial import UNFIT, Call, Changes, Term, Trial
from fluidnb.program import Array, Variable
from fluidnb.registry import builtin_ops

_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_COMMON = ("sqrt", "exp", "log", "sigmoid", "tanh")
_FUNCTIONS = (*_COMMON, "sin", "cos", "tan", "sinh", "cosh")
_CONFUSED = (
    _ARITHMETIC,
    _FUNCTIONS,
    ("less", "greater", "less_equal", "greater_equal", "equal", "not_equal"),
    ("abs", "sign", "relu"),
    ("maximum", "minimum"),
    ("multiply", "matmul"),
    ("logical_and", "logical_or"),
    ("bitwise_and", "bitwise_or"),
    ("reduce_sum", "mean", "max"),
)
_FORGOTTEN = ("negative", "abs", "sign", "transpose", "softmax", *_COMMON)


class Edits:
    """`known` are terms that the author had at hand. `error` runs the rule with some changes."""

    def __init__(self, trial: Trial, known: Sequence[Variable], error: Callable[[Changes], Array]):
        self.error = error
        self.numbers = [v for v in known if v.kind == "constant"]
        self.known = [v for v in known if v.kind != "constant"]
        # From the result backwards: an edit near it leaves the rule's other gradients alone.
        self.ops = [(op, op.outputs[0]) for op in reversed(trial.ops) if len(op.outputs) == 1]
        self.arguments = [v for v in trial.block.inputs if v.is_float]
        read = [*trial.results, *(v for op in reversed(trial.ops) for v in op.inputs)]
        self.terms = [v for v in dict.fromkeys(read) if v.is_float and v.kind != "constant"]
        # Each float operand, as the variable to replace and a way to make it with another one.
        self.uses = [
            (v, result, partial(Call.of, op, place))
            for op, result in self.ops
            for place, v in enumerate(op.inputs)
            if v.is_float
        ]
        counts = Counter(v for v, _, _ in self.uses)
        self.shared = {v for v in counts if counts[v] > 1}
        # Editing any other use is the same as editing its term.
        self.shared_uses = [use for use in self.uses if use[0] in self.shared]

    def __iter__(self) -> Iterator[tuple[str, Changes]]:
        for name, edits in (
            ("wrong_operand", self._other_arguments()),
            ("wrong_axis", self._other_axes()),
            ("wrong_operation", self._other_operations()),
            ("wrong_operation", self._forgotten_operations()),
            ("wrong_constant", self._other_constants()),
            ("wrong_operation", self._other_brackets()),
            ("wrong_operand", self._known_terms()),
            ("stray_factor", self._forgotten_factors()),
        ):
            yield from ((name, changes) for changes in edits)

    def _other_arguments(self) -> Iterator[Changes]:
        read = [v for v in self.terms if v.op is None]
        yield from ({a: b} for a in read for b in self.arguments if a is not b)
        yield from ({a: b, b: a} for a, b in itertools.combinations(read, 2))
        for v, result, using in self.uses:
            if v.op is None and (v in self.shared or v.kind == "constant"):
                yield from ({result: using(other)} for other in self.arguments)

    def _other_axes(self) -> Iterator[Changes]:
        for op, result in self.ops:
            for axis in (-1, *range(op.inputs[0].ndim - 1), None) if "axis" in op.attrs else ():
                attrs = op.attrs | {"axis": axis}
                yield {result: Call(op.definition, op.inputs, attrs)}
                if attrs.get("keepdims") is False:
                    yield {result: Call(op.definition, op.inputs, attrs | {"keepdims": True})}

    def _other_operations(self) -> Iterator[Changes]:
        """Another op, one too many, or its operands the other way round."""
        for op, result in self.ops:
            others = [type for group in _CONFUSED if op.type in group for type in group]
            terms: list[Term] = [Call(builtin_ops[type], op.inputs, op.attrs) for type in others]
            terms += [v for v in op.inputs if v.is_float]
            if len(op.inputs) > 1:
                *first, a, b = op.inputs
                terms.append(Call(op.definition, [*first, b, a], op.attrs))
            yield from ({result: term} for term in terms)

    def _forgotten_operations(self) -> Iterator[Changes]:
        for v, result, using in self.shared_uses:
            yield from ({result: using(term)} for term in _around(v))
        for v in self.terms:
            yield from ({v: term} for term in _around(v))

    def _other_constants(self) -> Iterator[Changes]:
        """Each number in the rule; and one that is missing, as a factor or an offset."""
        for op, result in self.ops:
            for name, n in op.attrs.items():
                for other in (-n, n - 1, n + 1) if type(n) in (int, float) else ():
                    yield {result: Call(op.definition, op.inputs, op.attrs | {name: other})}
        for v, result, using in self.uses:
            if v.kind == "constant" and not v.shape:
                yield from ({result: using(number)} for number in self.numbers)
                yield from self._fitted(result, using, float(v.value))
        for v in self.terms:
            yield from self._fitted(v, partial(_scaled, v), 1)
            yield from self._fitted(v, partial(_shifted, v), 0)
        for v, result, using in self.shared_uses:
            yield from self._fitted(result, partial(_scaled_use, using, v), 1)

    def _other_brackets(self) -> Iterator[Changes]:
        """An op and its operand's op, applied in the other order."""
        movable = (*_ARITHMETIC, *_FUNCTIONS, "negative", "pow")
        for v, result, using in self.uses:
            if v.op and result.op and v.op.type in movable and result.op.type in movable:
                place = len(v.op.inputs) - 1 if v is result.op.inputs[0] else 0  # the nearest one
                yield {result: Call.of(v.op, place, using(v.op.inputs[place]))}

    def _known_terms(self) -> Iterator[Changes]:
        yield from ({v: other} for v in self.terms for other in self.known)
        for _, result, using in self.shared_uses:
            yield from ({result: using(other)} for other in self.known)

    def _forgotten_factors(self) -> Iterator[Changes]:
        factors = [*self.arguments, *self.known]
        for v in self.terms:
            for other in factors:
                yield from ({v: Call(op, [v, other])} for op in (ops.multiply, ops.divide))
        for v, result, using in self.shared_uses:
            for other in factors:
                yield {result: using(Call(ops.multiply, [v, other]))}

    def _fitted(
        self, v: Variable, term: Callable[[float], Call], number: float
    ) -> Iterator[Changes]:
        """The term with the number that fits best, by Gauss-Newton: rounded, and then in full."""
        with suppress(*UNFIT):
            left = np.inf
            for _ in range(8):
                step = 1e-6 * (abs(number) or 1)
                error = self.error({v: term(number)})
                if not error @ error < 0.9 * left:  # a number that mends the rule shows at once
                    return
                if (left := float(error @ error)) < 1e-14:
                    break
                slope = (self.error({v: term(number + step)}) - error) / step
                number -= float(error @ slope / (slope @ slope))
            yield from ({v: term(n)} for n in (round(number, 2), float(f"{number:.7g}")))


def _scaled(v: Variable, number: float) -> Call:
    return Call(ops.multiply, [number, v])


def _shifted(v: Variable, number: float) -> Call:
    return Call(ops.add, [v, number])


def _scaled_use(using: Callable[[Term], Call], v: Variable, number: float) -> Call:
    return using(_scaled(v, number))


def _around(v: Variable) -> Iterator[Call]:
    """The ops that are often left out around a term."""
    yield from (Call(builtin_ops[type], [v]) for type in _FORGOTTEN)
    yield Call(ops.pow, [v], {"factor": 2})
    yield from (Call(definition, [1.0, v]) for definition in (ops.subtract, ops.divide))
    for definition, axis in itertools.product((ops.sum, ops.mean), (-1, 0) * (v.ndim > 1)):
        yield Call(definition, [v], {"axis": axis, "keepdims": True})
