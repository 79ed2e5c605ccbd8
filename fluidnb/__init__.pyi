# Written by docs/generate_ops.py.
# ruff: noqa
# fmt: off
from collections.abc import Sequence
from typing import Any
from fluidnb.program import Block as Block
from fluidnb.program import DeviceError as DeviceError
from fluidnb.program import Error as Error
from fluidnb.executor import Executor as Executor
from fluidnb.program import FeedError as FeedError
from fluidnb.program import FileError as FileError
from fluidnb.debugger import Finding as Finding
from fluidnb.program import GradientError as GradientError
from fluidnb.program import Operator as Operator
from fluidnb.program import Program as Program
from fluidnb.debugger import Report as Report
from fluidnb.program import RunError as RunError
from fluidnb.program import ShapeError as ShapeError
from fluidnb.debugger import Trace as Trace
from fluidnb.program import Variable as Variable
from fluidnb.backward import append_backward as append_backward
from fluidnb.debugger import check_gradients as check_gradients
from fluidnb.debugger import check_op as check_op
from fluidnb.executor import compare_devices as compare_devices
from fluidnb.control_flow import cond as cond
from fluidnb.program.declare import data as data
from fluidnb.views import debug as debug
from fluidnb.debugger import diagnose as diagnose
from fluidnb.importers import from_paddle as from_paddle
from fluidnb.importers import from_torch as from_torch
from fluidnb.backward import gradients as gradients
from fluidnb.layers import initializers as initializers
from fluidnb import layers as layers
from fluidnb.ops import linalg as linalg
from fluidnb.storage import load as load
from fluidnb.program.declare import name_scope as name_scope
from fluidnb.registry import op as op
from fluidnb import optimizer as optimizer
from fluidnb.registry import override_gradient as override_gradient
from fluidnb.program.declare import parameter as parameter
from fluidnb.control_flow import recurrent as recurrent
from fluidnb import registry as registry
from fluidnb.storage import save as save
from fluidnb.control_flow import sequence_mask as sequence_mask
from fluidnb.program.declare import state as state
from fluidnb.debugger import trace as trace
from fluidnb.training import train as train
from fluidnb import views as views
from fluidnb.control_flow import while_loop as while_loop
__version__: str
def abs(x: Any) -> Variable: 'The absolute value; its gradient at 0 is 0.'
def absolute_error(prediction: Any, target: Any) -> Variable: 'abs(prediction - target)'
def accuracy(scores: Any, labels: Any, axis: Any = -1) -> Variable: "The share of the examples whose largest score is their label's, as one number\n\nlabels: Integer classes, with the shape of the scores less their axis of classes.\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None."
def add(a: Any, b: Any) -> Variable: 'a + b'
def add_n(*terms: Any) -> Variable: "The sum of several terms; `append_backward` adds up a variable's uses with it."
def all(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'Whether every element is true\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def any(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'Whether any element is true\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Variable: 'Numbers from start, a step apart, up to but not including stop.\n\nAlone, `start` is the stop. Whole ends may be named sizes.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def arccos(x: Any) -> Variable: 'The inverse cosine'
def arcsin(x: Any) -> Variable: 'The inverse sine'
def arcsinh(x: Any) -> Variable: 'The inverse hyperbolic sine'
def arctan(x: Any) -> Variable: 'The inverse tangent'
def arctan2(a: Any, b: Any) -> Variable: 'The angle of the point (b, a)'
def arctanh(x: Any) -> Variable: 'The inverse hyperbolic tangent'
def argmax(x: Any, axis: Any = None, *, keepdims: Any = False) -> Variable: 'The place of the first largest element; over several axes, as a flat index into them.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def argmin(x: Any, axis: Any = None, *, keepdims: Any = False) -> Variable: 'The place of the first smallest element; over several axes, as a flat index into them.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def argsort(x: Any, axis: Any = -1) -> Variable: 'The places of the elements along an axis, from the smallest to the largest\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def argwhere(x: Any) -> Variable: 'The indices of the elements that are not zero, one row each'
def ascontiguousarray(x: Any) -> Variable: 'x, laid out row by row in memory'
def attention(query: Any, key: Any, value: Any, mask: Any = None, *, causal: Any = False, scale: Any = None) -> Variable: 'Scaled dot-product attention. query, key and value are (..., time, width) arrays.\n\n`mask` is true where a query may attend to a key, and `causal` also hides later keys. A query\nthat may attend to nothing gives zeros. `scale` multiplies the scores; the default is 1 /\nsqrt(width).'
def avg_pool2d(x: Any, size: Any = 2, stride: Any = None, padding: Any = 0, count_include_pad: Any = True) -> Variable: 'The mean of each window, whose `size` and `stride` are as in max_pool2d.\n\nAs in PyTorch, padding counts as zeros unless `count_include_pad` is false.\n\npadding: The border on each side: a number, a (height, width) pair, "same" or "valid".'
def batch_norm(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, axis: Any = 1, momentum: Any = 0.9, epsilon: Any = 1e-05, statistics: Any = 'auto', unbiased: Any = True) -> Variable: 'Each channel, standardised by the batch in training and by running statistics otherwise.\n\n`scale`, `bias`, `mean` and `variance` have one number for each channel on `axis`.\nIf the last two are fl.state variables, each update moves them to\nmomentum * old + (1 - momentum) * the batch\'s mean or variance, `unbiased` or not.\n`statistics` may be "batch" or "running", to use those in either mode.\n\nepsilon: A small number that keeps the divisor away from 0.'
def binary_cross_entropy(probabilities: Any, targets: Any) -> Variable: 'Binary cross-entropy of probabilities and targets; each logarithm stops at -100'
def bitwise_and(a: Any, b: Any) -> Variable: 'a & b'
def bitwise_or(a: Any, b: Any) -> Variable: 'a | b'
def bitwise_xor(a: Any, b: Any) -> Variable: 'a ^ b'
def brelu(x: Any, t_min: Any = 0.0, t_max: Any = 24.0) -> Variable: 'x, limited to the range from t_min to t_max'
def broadcast_to(x: Any, shape: Any) -> Variable: 'x, repeated along its missing axes and those of size 1.\n\nshape: A tuple of sizes. Each is a number or a name, such as "batch".'
def cast(x: Any, dtype: Any) -> Variable: 'x in another dtype. A gradient passes between floats only.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def ceil(x: Any) -> Variable: 'The smallest whole number from x on'
def cholesky(a: Any) -> Variable: 'The lower triangle L with L @ L.mT equal to a, which is symmetric and positive definite'
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Variable: 'x, limited to the range from a_min to a_max, which may also be called min and max.\n\nA bound may be a variable, or None for no bound.'
def concatenate(arrays: Any, axis: Any = 0) -> Variable: 'A list of arrays, joined along an existing axis.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def constant(value: Any, dtype: Any = None) -> Variable: 'A fixed value as a variable. Ops also take arrays and numbers directly.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def conv1d(x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1) -> Variable: 'conv2d for (batch, channels, length) signals, with a weight of three axes.\n\n`stride`, `padding` and `dilation` are numbers; `padding` may be "same" or "valid".\n\nbias: What is added to the result, one number for each channel or feature.\ngroups: How many groups the channels are split into. Each group is treated on its own.'
def conv2d(x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1) -> Variable: 'Cross-correlate (batch, channels, height, width) images with filters.\n\n`weight` is (out channels, in channels / groups, height, width).\n\nbias: What is added to the result, one number for each channel or feature.\nstride: How far the window moves: a number, or a (height, width) pair.\npadding: The border on each side: a number, a (height, width) pair, "same" or "valid".\ndilation: The distance between a filter\'s taps: a number, or a (height, width) pair.\ngroups: How many groups the channels are split into. Each group is treated on its own.'
def conv2d_transpose(x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0) -> Variable: 'The transpose of conv2d, which enlarges images; the weight is (in, out, height, width).\n\n`padding` crops each side of the result, and `output_padding` adds to its far sides.\n\nbias: What is added to the result, one number for each channel or feature.\nstride: How far the window moves: a number, or a (height, width) pair.'
def cos(x: Any) -> Variable: 'The cosine'
def cosh(x: Any) -> Variable: 'The hyperbolic cosine'
def cosine_similarity(a: Any, b: Any, axis: Any = -1, epsilon: Any = 1e-08) -> Variable: 'The cosine of the angle between vectors along an axis; 0 if either is zero\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nepsilon: A small number that keeps the divisor away from 0.'
def cross_entropy(probabilities: Any, labels: Any, axis: Any = -1) -> Variable: "-log(probabilities[label]), as in Fluid. PyTorch's is softmax_cross_entropy.\n\nlabels: Integer classes, with the shape of the scores less their axis of classes.\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None."
def cumprod(x: Any, axis: Any = None) -> Variable: 'Running products along an axis, or over the flattened array\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def cumsum(x: Any, axis: Any = None) -> Variable: 'Running sums along an axis, or over the flattened array\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def det(a: Any) -> Variable: 'The determinant of a square matrix, or of each in a stack'
def diag(x: Any, k: Any = 0) -> Variable: "A matrix's k-th diagonal, or the matrix that has a vector there"
def diagonal(x: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Variable: 'The diagonal of axis1 and axis2, or the one offset above it, along a new last axis'
def diff(x: Any, n: Any = 1, axis: Any = -1) -> Variable: 'The differences between neighbours along an axis, taken n times\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def divide(a: Any, b: Any) -> Variable: 'a / b'
def dot(a: Any, b: Any) -> Variable: "NumPy's dot product, for a right side of up to two axes"
def dropout(x: Any, rate: Any = 0.5) -> Variable: 'In training, zero each element with probability `rate` and scale the rest to keep the mean.\n\nEvery training run and every step of a loop draws a fresh mask. Otherwise x passes unchanged.'
def einsum(subscripts: Any, *operands: Any, optimize: Any = True) -> Variable: 'Einstein summation of operands, with subscripts in NumPy\'s notation.\n\nFor example `einsum("bij,bjk->bik", a, b)`. It contracts pair by pair, whatever `optimize` says.'
def elu(x: Any, alpha: Any = 1.0) -> Variable: 'x if x > 0, else alpha * (e ** x - 1)'
def embedding(table: Any, ids: Any) -> Variable: "The table's row for each id. Unlike in `table[ids]`, a negative id is an error."
def equal(a: Any, b: Any) -> Variable: 'a == b'
def erf(x: Any) -> Variable: 'The error function'
def exp(x: Any) -> Variable: 'e ** x'
def expand_dims(x: Any, axis: Any) -> Variable: 'x with new axes of size 1 at the given places\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def expm1(x: Any) -> Variable: 'e ** x - 1, accurate near 0'
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Variable: 'N rows of M columns, or of N, with ones on the k-th diagonal and zeros elsewhere.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def flip(x: Any, axis: Any = None) -> Variable: 'x with its elements reversed along the given axes, or along all\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def floor(x: Any) -> Variable: 'The largest whole number up to x'
def floor_divide(a: Any, b: Any) -> Variable: 'a // b'
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Variable: 'An array filled with fill_value: one number, or an array to repeat.\n\nshape: A tuple of sizes. Each is a number or a name, such as "batch".\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Variable: 'An array of x\'s shape and dtype, filled with fill_value. It does not need x\'s value.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def gelu(x: Any, approximate: Any = False) -> Variable: "x times the normal distribution's share below x; `approximate` takes the tanh form"
def greater(a: Any, b: Any) -> Variable: 'a > b'
def greater_equal(a: Any, b: Any) -> Variable: 'a >= b'
def group_norm(x: Any, groups: Any, epsilon: Any = 1e-05) -> Variable: "(batch, channels, ...) arrays, standardised within each example's groups of channels\n\ngroups: How many groups the channels are split into. Each group is treated on its own.\nepsilon: A small number that keeps the divisor away from 0."
def hard_shrink(x: Any, threshold: Any = 0.5) -> Variable: 'x if abs(x) > threshold, else 0'
def hard_sigmoid(x: Any, slope: Any = 0.2, offset: Any = 0.5) -> Variable: 'slope * x + offset, limited to the range from 0 to 1'
def hard_swish(x: Any, threshold: Any = 6.0, scale: Any = 6.0, offset: Any = 3.0) -> Variable: 'x * clip(x + offset, 0, threshold) / scale'
def hinge_loss(scores: Any, signs: Any, margin: Any = 1.0) -> Variable: 'max(0, margin - signs * scores), for targets of -1 and 1'
def hstack(arrays: Any) -> Variable: 'A list of arrays joined along axis 1, or vectors joined end to end.'
def huber_loss(prediction: Any, target: Any, delta: Any = 1.0) -> Variable: 'Half of (prediction - target) ** 2 up to an error of delta, and linear beyond it'
def identity(x: Any) -> Variable: 'x, as a new variable. For a size it is the identity matrix, as in NumPy.'
def inv(a: Any) -> Variable: 'The inverse of a square matrix, or of each in a stack'
def invert(x: Any) -> Variable: '~x'
def is_training() -> Variable: 'Whether this run is in training mode'
def isfinite(x: Any) -> Variable: 'Whether x is neither infinite nor NaN'
def isinf(x: Any) -> Variable: 'Whether x is infinite'
def isnan(x: Any) -> Variable: 'Whether x is NaN'
def kl_divergence(log_probabilities: Any, targets: Any, axis: Any = -1) -> Variable: 'The sum of targets * (log(targets) - log_probabilities) along an axis\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def layer_norm(x: Any, scale: Any = None, bias: Any = None, axis: Any = -1, epsilon: Any = 1e-05) -> Variable: 'x, standardised over the given axes of each example, times scale, plus bias.\n\nbias: What is added to the result, one number for each channel or feature.\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nepsilon: A small number that keeps the divisor away from 0.'
def leaky_relu(x: Any, alpha: Any = 0.02) -> Variable: 'x if x > 0, else alpha * x'
def less(a: Any, b: Any) -> Variable: 'a < b'
def less_equal(a: Any, b: Any) -> Variable: 'a <= b'
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, *, dtype: Any = None) -> Variable: 'num evenly spaced numbers from start to stop, which is left out unless endpoint.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def log(x: Any) -> Variable: 'The natural logarithm'
def log10(x: Any) -> Variable: 'The logarithm to base 10'
def log1p(x: Any) -> Variable: 'log(1 + x), accurate near 0'
def log2(x: Any) -> Variable: 'The logarithm to base 2'
def log_softmax(x: Any, axis: Any = -1) -> Variable: 'log(softmax(x)), finite where a probability would underflow\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def logaddexp(a: Any, b: Any) -> Variable: 'log(e ** a + e ** b), without overflow'
def logical_and(a: Any, b: Any) -> Variable: 'Whether both are true'
def logical_not(x: Any) -> Variable: 'Whether x is false'
def logical_or(a: Any, b: Any) -> Variable: 'Whether either is true'
def logical_xor(a: Any, b: Any) -> Variable: 'Whether exactly one is true'
def logsigmoid(x: Any) -> Variable: 'log(sigmoid(x)), without underflow'
def logsumexp(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'log(sum(exp(x))), without overflow\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def masked_softmax(x: Any, mask: Any, axis: Any = -1) -> Variable: 'Softmax over the places where the mask is true; a row with no such place gives zeros\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def matmul(a: Any, b: Any) -> Variable: "The matrix product a @ b, with NumPy's rules for vectors and batches"
def max(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'The largest element. Along one axis the first tie gets the gradient; otherwise they share.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def max_pool2d(x: Any, size: Any = 2, stride: Any = None, padding: Any = 0) -> Variable: 'The largest element of each window; the first of a tie gets the gradient.\n\nx is (batch, channels, height, width). `size` and `stride` are numbers or pairs, and the stride\ndefaults to the size.\n\npadding: The border on each side: a number, a (height, width) pair, "same" or "valid".'
def maximum(a: Any, b: Any) -> Variable: 'The larger of a and b; a tie shares the gradient evenly.'
def mean(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'The mean over the given axes, or over all\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def min(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'The smallest element. Ties are treated as in `max`.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def minimum(a: Any, b: Any) -> Variable: 'The smaller of a and b; a tie shares the gradient evenly.'
def mish(x: Any) -> Variable: 'x * tanh(softplus(x))'
def moveaxis(x: Any, source: Any, destination: Any) -> Variable: 'x with its source axis, or several, moved to destination.'
def multiply(a: Any, b: Any) -> Variable: 'a * b'
def nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Variable: 'x, with the numbers nan, posinf and neginf in place of NaN and the infinities'
def negative(x: Any) -> Variable: '-x'
def nll_loss(log_probabilities: Any, labels: Any, axis: Any = -1, ignore_index: Any = None) -> Variable: '-log_probabilities[label], for the output of log_softmax\n\nlabels: Integer classes, with the shape of the scores less their axis of classes.\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nignore_index: A label whose examples get a loss of 0. They still count in fl.mean.'
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Variable: 'The Euclidean norm over any axes, or the ord-norm along one; its gradient at 0 is 0\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def normalize(x: Any, axis: Any = -1, epsilon: Any = 1e-12) -> Variable: 'x over its Euclidean norm along the given axes, or over epsilon if that is larger\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nepsilon: A small number that keeps the divisor away from 0.'
def not_equal(a: Any, b: Any) -> Variable: 'a != b'
def one_hot(labels: Any, classes: Any, dtype: Any = None) -> Variable: '1 at each of the integer `labels` on a new last axis of size `classes`, 0 elsewhere.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def ones(shape: Any, dtype: Any = None) -> Variable: 'An array of ones.\n\nshape: A tuple of sizes. Each is a number or a name, such as "batch".\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def ones_like(x: Any, dtype: Any = None) -> Variable: 'Ones of x\'s shape and dtype.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def outer(a: Any, b: Any) -> Variable: 'Every element of a times every element of b'
def pad(x: Any, pad_width: Any, mode: Any = 'constant', constant_values: Any = 0) -> Variable: 'x with a border, as in NumPy.\n\n`pad_width` is a (before, after) pair for each axis, or one pair or number for all. The `mode`\nis constant, which fills with `constant_values`, or edge, reflect, symmetric or wrap.'
def pow(x: Any, factor: Any = 1.0) -> Variable: 'x ** factor, for a fixed number'
def power(a: Any, b: Any) -> Variable: 'a ** b'
def prelu(x: Any, alpha: Any) -> Variable: 'x if x > 0, else alpha * x, where alpha is an array that can be learned'
def prod(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'The product. Its gradient divides by nothing, so zeros are safe at every order.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def random_normal(shape: Any, dtype: Any = None) -> Variable: 'Standard normal numbers, fresh in every run and every step of a loop.\n\nshape: A tuple of sizes. Each is a number or a name, such as "batch".\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def random_uniform(shape: Any, dtype: Any = None) -> Variable: 'Numbers from 0 up to 1, fresh in every run and every step of a loop.\n\nshape: A tuple of sizes. Each is a number or a name, such as "batch".\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def ravel(x: Any) -> Variable: 'All elements along one axis'
def reciprocal(x: Any) -> Variable: '1 / x'
def relu(x: Any) -> Variable: 'max(x, 0); its gradient at 0 is 0'
def relu6(x: Any, threshold: Any = 6.0) -> Variable: 'x, limited to the range from 0 to threshold'
def remainder(a: Any, b: Any) -> Variable: 'a % b, with the sign of b'
def repeat(x: Any, repeats: Any, axis: Any = None) -> Variable: 'Each element `repeats` times in a row, along an axis or in the flattened array\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def reshape(x: Any, shape: Any) -> Variable: 'The same elements in another shape. One size may be -1.\n\nshape: A tuple of sizes. Each is a number or a name, such as "batch".'
def rint(x: Any) -> Variable: 'The nearest whole number; a tie goes to the even one.'
def rms_norm(x: Any, axis: Any = -1, epsilon: Any = 1e-05) -> Variable: 'x over its root mean square along the given axes\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nepsilon: A small number that keeps the divisor away from 0.'
def roll(x: Any, shift: Any, axis: Any = None) -> Variable: 'x moved by shift along axes, or as a flat array; what leaves one end enters the other\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def round(x: Any, decimals: Any = 0) -> Variable: 'x, rounded to a number of decimals; a tie goes to the even digit.'
def rsqrt(x: Any) -> Variable: '1 / sqrt(x)'
def segment_sum(x: Any, ids: Any, count: Any) -> Variable: '`count` rows, of which row i is the sum of the rows of x whose entry in ids is i.'
def selu(x: Any) -> Variable: 'elu, with the scale and alpha that keep the mean at 0 and the variance at 1'
def sigmoid(x: Any) -> Variable: '1 / (1 + e ** -x)'
def sigmoid_cross_entropy(logits: Any, targets: Any) -> Variable: 'Binary cross-entropy of sigmoid(logits) and targets, stable at any logit'
def sign(x: Any) -> Variable: '-1, 0 or 1'
def silu(x: Any) -> Variable: 'x * sigmoid(x)'
def sin(x: Any) -> Variable: 'The sine'
def sinh(x: Any) -> Variable: 'The hyperbolic sine'
def slogdet(a: Any) -> Sequence[Variable]: "The determinant's sign and the logarithm of its size, which does not overflow"
def soft_relu(x: Any, threshold: Any = 40.0) -> Variable: 'softplus of x, after x is limited to the range from -threshold to threshold'
def softmax(x: Any, axis: Any = -1) -> Variable: 'Weights that sum to 1 along an axis, in proportion to e ** x\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def softmax_cross_entropy(logits: Any, labels: Any, axis: Any = -1, ignore_index: Any = None) -> Variable: '-log(softmax(logits)[label]). `labels` are class indices, or probabilities per class.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nignore_index: A label whose examples get a loss of 0. They still count in fl.mean.'
def softplus(x: Any) -> Variable: 'log(1 + e ** x), without overflow'
def softshrink(x: Any, lambd: Any = 0.5) -> Variable: 'x moved towards 0 by lambd, stopping there'
def softsign(x: Any) -> Variable: 'x / (1 + abs(x))'
def solve(a: Any, b: Any) -> Variable: 'The x for which a @ x equals b, where b is one vector or a matrix'
def sort(x: Any, axis: Any = -1) -> Variable: 'x in rising order along an axis\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def split(x: Any, indices_or_sections: Any, axis: Any = 0) -> Sequence[Variable]: 'x in pieces along an axis.\n\n`indices_or_sections` is a number of equal pieces, or a list of rising indices to cut at.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def sqrt(x: Any) -> Variable: 'The square root'
def square(x: Any) -> Variable: 'x * x'
def squared_error(prediction: Any, target: Any) -> Variable: '(prediction - target) ** 2'
def squeeze(x: Any, axis: Any = None) -> Variable: 'x without the given axes of size 1, or without all that are declared as 1\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def stack(arrays: Any, axis: Any = 0) -> Variable: 'A list of arrays of one shape, joined along a new axis.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def standardize(x: Any, axis: Any = -1, epsilon: Any = 1e-05) -> Variable: 'x, shifted and scaled to mean 0 and variance 1 over the given axes\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nepsilon: A small number that keeps the divisor away from 0.'
def stanh(x: Any, scale_a: Any = 0.6666666666666666, scale_b: Any = 1.7159) -> Variable: 'scale_b * tanh(scale_a * x)'
def std(x: Any, axis: Any = None, ddof: Any = 0, keepdims: Any = False) -> Variable: 'The square root of var, with its ddof; the gradient is 0 where the elements are equal\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def stop_gradient(x: Any) -> Variable: 'x, but no gradient flows back through it'
def subtract(a: Any, b: Any) -> Variable: 'a - b'
def sum(x: Any, axis: Any = None, keepdims: Any = False) -> Variable: 'The sum over the given axes, or over all\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def swapaxes(x: Any, axis1: Any, axis2: Any) -> Variable: 'x with axis1 and axis2 exchanged.'
def swish(x: Any, beta: Any = 1.0) -> Variable: 'x * sigmoid(beta * x)'
def take(x: Any, indices: Any, axis: Any = None) -> Variable: 'The elements at these indices along an axis, or in the flattened array.\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Variable: 'One element of x for each of the indices, which say where along the axis\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def tan(x: Any) -> Variable: 'The tangent'
def tanh(x: Any) -> Variable: 'The hyperbolic tangent'
def tanh_shrink(x: Any) -> Variable: 'x - tanh(x)'
def tensordot(a: Any, b: Any, axes: Any = 2) -> Variable: "The sum of products over a's last and b's first `axes`, or over two lists of axes"
def thresholded_relu(x: Any, threshold: Any = 1.0) -> Variable: 'x if x > threshold, else 0'
def tile(x: Any, reps: Any) -> Variable: 'Copies of x side by side, `reps` along each axis'
def top_k(x: Any, k: Any, axis: Any = -1) -> Sequence[Variable]: 'The k largest elements along an axis, largest first, and their places\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.'
def transpose(x: Any, axes: Any = None) -> Variable: 'x with its axes in the given order, or reversed'
def tril(x: Any, k: Any = 0) -> Variable: 'x with zeros above its k-th diagonal'
def triu(x: Any, k: Any = 0) -> Variable: 'x with zeros below its k-th diagonal'
def var(x: Any, axis: Any = None, ddof: Any = 0, keepdims: Any = False) -> Variable: 'The variance; as in NumPy, the divisor is the count minus ddof\n\naxis: Counted from 0, or from the end if negative. Reductions also take a tuple or None.\nkeepdims: Whether the reduced axes stay, with size 1.'
def vstack(arrays: Any) -> Variable: 'A list of arrays joined along axis 0; a vector counts as a row.'
def where(condition: Any, a: Any, b: Any) -> Variable: 'a where the condition holds, b elsewhere. Both are computed; fl.cond computes only one.'
def zeros(shape: Any, dtype: Any = None) -> Variable: 'An array of zeros. Its shape may hold names, such as "batch".\n\nshape: A tuple of sizes. Each is a number or a name, such as "batch".\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
def zeros_like(x: Any, dtype: Any = None) -> Variable: 'Zeros of x\'s shape and dtype.\n\ndtype: Such as "float32" or "int64". Without it, floats adopt the dtype that they meet.'
