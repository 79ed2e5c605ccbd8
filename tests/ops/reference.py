"""Plain NumPy versions of what NumPy lacks, written for clarity alone."""

import math

import numpy as np


def erf(x):
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def standardize(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def _pair(value):
    return np.broadcast_to(value, 2)


def _windows(x, size, stride, padding, dilation=1, fill=0):
    """(batch, channels, rows, columns, window rows, window columns)"""
    (down, across), (tall, wide) = _pair(stride), _pair(dilation)
    span = _pair(dilation) * (_pair(size) - 1) + 1
    same = [((n - 1) // 2, n // 2) for n in span]
    borders = same if padding == "same" else [(p, p) for p in _pair(padding)]
    x = np.pad(x, [(0, 0), (0, 0), *borders], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, tuple(span), (2, 3))
    return windows[:, :, ::down, ::across, ::tall, ::wide]


def conv2d(x, weight, bias=0, stride=1, padding=0, dilation=1, groups=1):
    windows = _windows(x, weight.shape[2:], stride, padding, dilation)
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    y = np.concatenate([np.einsum("bcrsij,fcij->bfrs", *pair) for pair in pairs], 1)
    return y + np.reshape(bias, (-1, 1, 1))


def conv2d_transpose(x, weight, bias, stride=1, padding=0, output_padding=0):
    size, spare = np.array(weight.shape[2:]), _pair(output_padding)
    height, width = (np.array(x.shape[2:]) - 1) * stride + size + spare
    y = np.zeros((len(x), weight.shape[1], height, width))
    for row, column in np.ndindex(x.shape[2:]):
        top, left = row * stride, column * stride
        patch = np.einsum("bc,cfij->bfij", x[:, :, row, column], weight)
        y[:, :, top : top + size[0], left : left + size[1]] += patch
    return y[:, :, padding : height - padding, padding : width - padding] + bias[:, None, None]


def max_pool2d(x, size, stride=None, padding=0):
    return _windows(x, size, stride or size, padding, fill=-np.inf).max((4, 5))


def avg_pool2d(x, size, stride=None, padding=0, count_include_pad=True):
    fill = 0 if count_include_pad else np.nan
    return np.nanmean(_windows(x, size, stride or size, padding, fill=fill), (4, 5))
