import numpy as np

import fluidnb as fl


def model(build, dtype="float64", **values):
    """The loss that `build` makes of parameters with these values."""
    with fl.Program():
        return build(**{n: fl.parameter(n, value=np.asarray(v, dtype)) for n, v in values.items()})


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def kinds(report, *severities):
    return [f.kind for f in report.findings if f.severity in (severities or ("fault", "warning"))]


def only(report, kind):
    """The report's one fault or warning, which must be of this kind."""
    assert kinds(report) == [kind], report
    return report.findings[0]


def passes(report):
    assert report.ok and not kinds(report), report
    return report


def rnn(step, data, state=0.0, loss=lambda outputs, last: fl.sum(last), lengths=None, **values):
    """(loss, feed) of `h = step(x_t, h, **parameters)` over float32 data."""
    with fl.Program():
        x = fl.data("x", ("time", *data.shape[1:]))
        weights = {n: fl.parameter(n, value=np.float32(v)) for n, v in values.items()}

        def cell(x_t, h):
            h = step(x_t, h, **weights).named("h")
            return h, h

        return loss(*fl.recurrent(cell, x, fl.full(data.shape[1:], state), lengths)), {"x": data}
