"""The op library, a file per family. This module is also the `xp` that traced kernels get.

Whatever a family defines with `@composite`, `@primitive` or `@function` becomes `fl.<name>`,
unless its name starts with an underscore or it says `public=False`.
"""
# ruff: noqa: F403, F405

from operator import attrgetter

from fluidnb.ops import linalg
from fluidnb.ops.activations import *
from fluidnb.ops.arithmetic import *
from fluidnb.ops.convolution import *
from fluidnb.ops.creation import *
from fluidnb.ops.effects import *
from fluidnb.ops.elementary import *
from fluidnb.ops.indexing import *
from fluidnb.ops.layout import *
from fluidnb.ops.linalg import *
from fluidnb.ops.logic import *
from fluidnb.ops.losses import *
from fluidnb.ops.normalization import *
from fluidnb.ops.products import *
from fluidnb.ops.publishing import publish
from fluidnb.ops.randomness import *
from fluidnb.ops.rearranging import *
from fluidnb.ops.reductions import *
from fluidnb.ops.sorting import *

PUBLIC = publish(globals())

# NumPy's and SciPy's other names for the same ops.
amax, amin, absolute, true_divide, mod = max, min, abs, divide, remainder
astype, concat, permute_dims, around = cast, concatenate, transpose, round
expit, log_expit = sigmoid, logsigmoid
shape, ndim, size = map(attrgetter, ("shape", "ndim", "size"))
