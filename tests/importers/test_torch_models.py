"""Whole models, with and without a planted fault."""

import numpy as np
import pytest

import fluidnb as fl
from tests.importers.support import (
    BadSwish,
    Swish,
    assert_like_eager,
    capture,
    kinds,
    line_of,
    torch,
)

nn, F = torch.nn, torch.nn.functional


class Act(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function.apply

    def forward(self, x):
        return self.function(x)


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x, labels):
        return F.cross_entropy(self.body(x).flatten(0, -2), labels.flatten())


class Tagger(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.embed, self.act, self.out = nn.Embedding(11, 4), Act(act), nn.Linear(10, 3)
        self.lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True)

    def forward(self, words, tags):
        states, _ = self.lstm(self.act(self.embed(words)))
        return F.cross_entropy(self.out(states).transpose(1, 2), tags)


def mlp(act):
    model = Classifier(nn.Linear(4, 8), Act(act), nn.Dropout(0.3), nn.Linear(8, 3))
    return model, torch.randn(6, 4), torch.randint(3, (6,))


def cnn(act):
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), Act(act), nn.ReLU(True), nn.MaxPool2d(2)
    model = Classifier(*layers, nn.Flatten(), nn.Linear(12, 3))
    return model, torch.randn(4, 1, 6, 6), torch.randint(3, (4,))


def tagger(act):
    return Tagger(act), torch.randint(11, (2, 7)), torch.randint(3, (2, 7))


def transformer(act):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Classifier(Act(act), nn.TransformerEncoder(layer, 2), nn.Linear(8, 3))
    model.body.insert(0, nn.Linear(4, 8))
    return model, torch.randn(2, 5, 4), torch.randint(3, (2, 5))


MODELS = [mlp, cnn, tagger, transformer]


@pytest.mark.parametrize("make", MODELS)
def test_a_healthy_model_matches_and_passes(make):
    model, *args = make(Swish)
    loss, feed = assert_like_eager(model, *args, parameters=model.named_parameters())
    assert [p.name for p in loss.program.parameters] == [*dict(model.named_parameters())]
    for report in (fl.check_gradients(loss, feed), fl.diagnose(loss, feed)):
        assert report.ok and not kinds(report), report


@pytest.mark.parametrize("make", MODELS)
def test_a_wrong_backward_is_blamed_by_class_and_lines(make):
    model, *args = make(BadSwish)
    report = fl.check_gradients(
        *assert_like_eager(model, *args, parameters=model.named_parameters())
    )
    assert kinds(report) == ["wrong_gradient"]
    finding = report.findings[0]
    assert finding.op.type == "BadSwish" and "`BadSwish` for `x`" in finding.message
    assert finding.op.source[:2] == (__file__, line_of(Act, "return self.function"))
    assert finding.rule.line == line_of(BadSwish, "def backward") - 1
    assert finding.step is None


def test_module_paths_are_scopes_and_the_views_draw_them():
    model, *args = transformer(Swish)
    loss, feed = capture(model, *args)
    scopes = {op.scope for op in loss.program.blocks[0].ops}
    assert ("body", "2", "layers", "1", "self_attn") in scopes
    assert "BadSwish" in fl.debug(*capture(*mlp(BadSwish))).to_svg()
    assert fl.trace(loss, feed).grad("x").any()


@pytest.mark.parametrize(
    ("kind", "options", "gates"),
    [
        ("RNN", {"nonlinearity": "relu", "bias": False}, []),
        ("RNN", {"num_layers": 2, "bidirectional": True}, []),
        ("GRU", {"num_layers": 3, "dropout": 0.4, "batch_first": True}, ["reset_gate"]),
        ("LSTM", {"num_layers": 2, "dropout": 0.4, "bidirectional": True}, ["forget_gate"]),
        ("LSTM", {"proj_size": 2}, ["input_gate", "output_gate"]),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_modules_become_loops(kind, options, gates, packed):
    rnn = getattr(nn, kind)(3, 4, **options)

    def run(x, lengths):
        if packed:
            x = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, final = rnn(x)
        y = nn.utils.rnn.pad_packed_sequence(y)[0] if packed else y
        return y.sin().sum() + final[-1].square().sum()

    args = torch.randn(5, 3, 3), torch.tensor([2, 5, 3])
    loss, feed = assert_like_eager(run, *args, parameters=rnn.named_parameters())
    stepper = fl.views.Stepper(fl.trace(loss, feed))
    assert {f"layer0/{gate}" for gate in gates} <= {*stepper.variables}
    if packed:
        with pytest.raises(fl.RunError, match="from_torch again"):
            fl.trace(loss, feed | {"lengths": [5, 4, 1]})


def test_an_lstm_has_the_true_gradient_at_each_step():
    lstm, cell, x = nn.LSTM(3, 4), nn.LSTMCell(3, 4), torch.randn(6, 2, 3)
    cell.load_state_dict({name[:-3]: w for name, w in lstm.state_dict().items()})
    state, states = None, []
    for x_t in x:
        state = cell(x_t, state)
        states.append(state[0])
    expected = torch.autograd.grad(states[-1].sum(), states)
    trace = fl.trace(*capture(lambda x: lstm(x)[0][-1].sum(), x))
    np.testing.assert_allclose(trace.grad("layer0/hidden"), torch.stack(expected), atol=1e-6)


class HandWritten(nn.Module):
    def __init__(self, act=torch.tanh):
        super().__init__()
        self.cells = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.act = act

    def forward(self, xs, scales):
        h = torch.zeros(2, 3)
        for t in range(len(xs)):
            h = h + xs[t] * torch.log(scales[t])
            for cell in self.cells:
                h = self.act(cell(h))
        return h.sum()


def test_a_nan_in_a_python_loop_has_its_step():
    scales = torch.full((50,), 2.0)
    scales[37] = -1
    loss, feed = capture(HandWritten(), torch.randn(50, 2, 3), scales)
    (finding,) = fl.diagnose(loss, feed).findings
    assert (finding.kind, finding.op.type, finding.step) == ("non_finite", "log", 37)
    assert finding.op.source.line == line_of(HandWritten, "torch.log")
    assert "at step 37" in finding.message and "torch.log1p" in finding.message
    assert fl.trace(loss, feed).breakpoint(when=np.isnan).step == 37
    feed["scales"][37] = 2
    assert fl.diagnose(loss, feed).findings[0].kind == "vanishing"
    feed["xs"][12, 1, 1] = np.nan
    assert fl.diagnose(loss, feed).findings[0].step == 12


@pytest.mark.parametrize("state_first", [None, False, True])
def test_a_nan_in_the_feed_has_the_first_step_that_reads_it(state_first):
    project, lstm, x = nn.Linear(3, 3), nn.LSTM(3, 3, batch_first=True), torch.randn(2, 20, 3)
    x[1, 11:, 0] = torch.nan

    def run(x):
        if state_first is None:
            return lstm(project(x))[0].sum()
        h, xs = torch.zeros(2, 3), project(x)
        for t in range(20):
            h = torch.tanh(h + xs[:, t] if state_first else xs[:, t] + h)
        return h.sum()

    finding = fl.diagnose(*capture(run, x)).findings[0]
    assert finding.step == 11 and "The feed for `x` holds NaN" in finding.message


def test_a_wrong_backward_in_a_python_loop_is_one_finding():
    loss, feed = capture(HandWritten(BadSwish.apply), torch.randn(4, 2, 3), torch.ones(4) * 2)
    report = fl.check_gradients(loss, feed)
    assert kinds(report) == ["wrong_gradient"] and report.findings[0].step == 0


def plain_iteration(cells, xs):
    h = 0
    for x in xs:
        h = h + x
        h = sum([h, h, h]).sqrt()
    return h


def only_inner_calls(cells, xs):
    for x in xs:
        for cell in cells:
            h = (cell(x) * 0 + x).sqrt()
    return h


def layers_outside(cells, xs):
    for cell in cells:
        xs = [(cell(x) * 0 + x).sqrt() for x in xs]
    return sum(xs)


def backwards(cells, xs):
    h = 0
    for t in reversed(range(len(xs))):
        h = h + xs[t].sqrt()
    return h


def with_while(cells, xs):
    h, t = 0, 0
    while t < len(xs):
        if t > 3:
            h = h + xs[t].sqrt()
        h, t = h + cells[0](xs[0]), t + 1
    return h


@pytest.mark.parametrize(
    "loop", [plain_iteration, only_inner_calls, layers_outside, backwards, with_while]
)
def test_kinds_of_python_loop(loop):
    cells, xs = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]), torch.ones(7, 2)
    xs[6 if loop is only_inner_calls else 5] = -100
    report = fl.diagnose(*capture(lambda xs: loop(cells, xs).sum(), xs))
    assert report.findings[0].step == (6 if loop is only_inner_calls else 5)


def test_diagnose_knows_what_torch_calls_mean():
    first, last, x = nn.Linear(4, 8), nn.Linear(8, 3), torch.randn(16, 4)
    labels, targets = torch.randint(3, (16,)), torch.randn(16)

    def found(fn):
        report = fl.diagnose(*capture(fn, x))
        return kinds(report), report.findings[0].message

    assert found(lambda x: F.cross_entropy(last(first(x)).softmax(1), labels))[0] == [
        "double_softmax"
    ]
    assert found(lambda x: (first(x)[:, :1] - targets).pow(2).mean())[0] == ["suspicious_broadcast"]
    with pytest.warns(UserWarning, match="target size"):
        assert found(lambda x: F.mse_loss(first(x)[:, :1], targets))[0] == ["suspicious_broadcast"]
    dead, message = found(lambda x: last(F.relu(first(x) - 50, True)).sum())
    assert dead[0] == "dead_units" and "F.leaky_relu" in message
    assert "F.log_softmax" in found(lambda x: (1e4 * first(x)).softmax(1).log().mean())[1]
    for cut, word in [
        (torch.Tensor.detach, "detach"),
        (lambda h: h.data, "data"),
        (torch.autograd.Variable, "detach"),
        (lambda h: torch.tensor(h.tolist()), "tolist"),
        (torch.no_grad()(lambda h: first(h[:, :4]).tanh()), "no_grad"),
    ]:
        names, message = found(lambda x, cut=cut: last(cut(first(x))).sum())
        assert names == ["cut_gradient"] and f"`{word}`" in message and "first.weight" in message


def test_a_with_or_a_try_does_not_stretch_a_loop():
    w = nn.Parameter(torch.ones(2))

    def model(h):
        for _ in range(3):
            with torch.no_grad():
                scale = h.abs()
            try:
                h = (h * w * scale).tanh()
            except ValueError:
                continue
        return h.sum()

    ops = capture(model, torch.ones(2))[0].program.blocks[0].ops
    scopes = [op.scope for op in ops if op.type in ("tanh", "sum")]
    assert scopes == [("step 0",), ("step 1",), ("step 2",), ()]
