from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Program(_message.Message):
    __slots__ = ("seed", "runs", "counters", "sizes", "types", "arrays", "bodies", "graph", "passes")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SEED_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    BODIES_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    seed: int
    runs: int
    counters: _containers.ScalarMap[str, int]
    sizes: _containers.RepeatedCompositeFieldContainer[Size]
    types: _containers.RepeatedCompositeFieldContainer[Type]
    arrays: _containers.RepeatedScalarFieldContainer[int]
    bodies: _containers.RepeatedCompositeFieldContainer[Body]
    graph: Graph
    passes: _containers.RepeatedCompositeFieldContainer[BackwardPass]
    def __init__(self, seed: _Optional[int] = ..., runs: _Optional[int] = ..., counters: _Optional[_Mapping[str, int]] = ..., sizes: _Optional[_Iterable[_Union[Size, _Mapping]]] = ..., types: _Optional[_Iterable[_Union[Type, _Mapping]]] = ..., arrays: _Optional[_Iterable[int]] = ..., bodies: _Optional[_Iterable[_Union[Body, _Mapping]]] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., passes: _Optional[_Iterable[_Union[BackwardPass, _Mapping]]] = ...) -> None: ...

class Size(_message.Message):
    __slots__ = ("number", "name", "sum", "product", "quotient", "minimum")
    class Operands(_message.Message):
        __slots__ = ("sizes",)
        SIZES_FIELD_NUMBER: _ClassVar[int]
        sizes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, sizes: _Optional[_Iterable[int]] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    PRODUCT_FIELD_NUMBER: _ClassVar[int]
    QUOTIENT_FIELD_NUMBER: _ClassVar[int]
    MINIMUM_FIELD_NUMBER: _ClassVar[int]
    number: int
    name: str
    sum: Size.Operands
    product: Size.Operands
    quotient: Size.Operands
    minimum: Size.Operands
    def __init__(self, number: _Optional[int] = ..., name: _Optional[str] = ..., sum: _Optional[_Union[Size.Operands, _Mapping]] = ..., product: _Optional[_Union[Size.Operands, _Mapping]] = ..., quotient: _Optional[_Union[Size.Operands, _Mapping]] = ..., minimum: _Optional[_Union[Size.Operands, _Mapping]] = ...) -> None: ...

class Type(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("declared", "block")
    DECLARED_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    declared: _containers.RepeatedCompositeFieldContainer[Variable]
    block: Block
    def __init__(self, declared: _Optional[_Iterable[_Union[Variable, _Mapping]]] = ..., block: _Optional[_Union[Block, _Mapping]] = ...) -> None: ...

class Variable(_message.Message):
    __slots__ = ("name", "type", "kind", "stop_gradient", "weak", "label", "origin", "array", "initial_digest")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RESULT: _ClassVar[Variable.Kind]
        INPUT: _ClassVar[Variable.Kind]
        DATA: _ClassVar[Variable.Kind]
        PARAMETER: _ClassVar[Variable.Kind]
        STATE: _ClassVar[Variable.Kind]
        CONSTANT: _ClassVar[Variable.Kind]
    RESULT: Variable.Kind
    INPUT: Variable.Kind
    DATA: Variable.Kind
    PARAMETER: Variable.Kind
    STATE: Variable.Kind
    CONSTANT: Variable.Kind
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    STOP_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    WEAK_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    INITIAL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: int
    kind: Variable.Kind
    stop_gradient: bool
    weak: bool
    label: str
    origin: int
    array: int
    initial_digest: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[int] = ..., kind: _Optional[_Union[Variable.Kind, str]] = ..., stop_gradient: bool = ..., weak: bool = ..., label: _Optional[str] = ..., origin: _Optional[int] = ..., array: _Optional[int] = ..., initial_digest: _Optional[str] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("index", "inputs", "ops", "outputs", "forward")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    index: int
    inputs: _containers.RepeatedCompositeFieldContainer[Variable]
    ops: _containers.RepeatedCompositeFieldContainer[Operator]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    forward: int
    def __init__(self, index: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[Variable, _Mapping]]] = ..., ops: _Optional[_Iterable[_Union[Operator, _Mapping]]] = ..., outputs: _Optional[_Iterable[int]] = ..., forward: _Optional[int] = ...) -> None: ...

class Operator(_message.Message):
    __slots__ = ("type", "inputs", "outputs", "attrs", "blocks", "body", "role", "scope", "source", "forward", "origin", "backward")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FORWARD: _ClassVar[Operator.Role]
        BACKWARD: _ClassVar[Operator.Role]
        OPTIMIZE: _ClassVar[Operator.Role]
    FORWARD: Operator.Role
    BACKWARD: Operator.Role
    OPTIMIZE: Operator.Role
    TYPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    type: OpType
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Variable]
    attrs: _containers.RepeatedCompositeFieldContainer[Attribute]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    body: int
    role: Operator.Role
    scope: _containers.RepeatedScalarFieldContainer[str]
    source: Source
    forward: int
    origin: int
    backward: int
    def __init__(self, type: _Optional[_Union[OpType, _Mapping]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[_Union[Variable, _Mapping]]] = ..., attrs: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., body: _Optional[int] = ..., role: _Optional[_Union[Operator.Role, str]] = ..., scope: _Optional[_Iterable[str]] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., forward: _Optional[int] = ..., origin: _Optional[int] = ..., backward: _Optional[int] = ...) -> None: ...

class OpType(_message.Message):
    __slots__ = ("name", "order", "custom")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_FIELD_NUMBER: _ClassVar[int]
    name: str
    order: int
    custom: bool
    def __init__(self, name: _Optional[str] = ..., order: _Optional[int] = ..., custom: bool = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("place", "line")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    place: str
    line: int
    def __init__(self, place: _Optional[str] = ..., line: _Optional[int] = ...) -> None: ...

class Attribute(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: Value
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("boolean", "integer", "real", "text", "size", "dtype", "scalar_type", "array", "tuple", "slice", "ellipsis", "dict", "large_integer")
    class Items(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Value]
        def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...
    class Entries(_message.Message):
        __slots__ = ("entries",)
        ENTRIES_FIELD_NUMBER: _ClassVar[int]
        entries: _containers.RepeatedCompositeFieldContainer[Attribute]
        def __init__(self, entries: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ...) -> None: ...
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SCALAR_TYPE_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    ELLIPSIS_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    LARGE_INTEGER_FIELD_NUMBER: _ClassVar[int]
    boolean: bool
    integer: int
    real: float
    text: str
    size: int
    dtype: str
    scalar_type: str
    array: int
    tuple: Value.Items
    slice: Value.Items
    ellipsis: bool
    dict: Value.Entries
    large_integer: int
    def __init__(self, boolean: bool = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ..., size: _Optional[int] = ..., dtype: _Optional[str] = ..., scalar_type: _Optional[str] = ..., array: _Optional[int] = ..., tuple: _Optional[_Union[Value.Items, _Mapping]] = ..., slice: _Optional[_Union[Value.Items, _Mapping]] = ..., ellipsis: bool = ..., dict: _Optional[_Union[Value.Entries, _Mapping]] = ..., large_integer: _Optional[int] = ...) -> None: ...

class Body(_message.Message):
    __slots__ = ("graph", "reads", "writes", "source")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    graph: Graph
    reads: _containers.RepeatedScalarFieldContainer[int]
    writes: _containers.RepeatedScalarFieldContainer[int]
    source: Source
    def __init__(self, graph: _Optional[_Union[Graph, _Mapping]] = ..., reads: _Optional[_Iterable[int]] = ..., writes: _Optional[_Iterable[int]] = ..., source: _Optional[_Union[Source, _Mapping]] = ...) -> None: ...

class BackwardPass(_message.Message):
    __slots__ = ("loss", "block", "source", "reach", "path", "gradients", "contributions", "rules", "log", "superseded")
    class Gradient(_message.Message):
        __slots__ = ("variable", "gradient", "use")
        VARIABLE_FIELD_NUMBER: _ClassVar[int]
        GRADIENT_FIELD_NUMBER: _ClassVar[int]
        USE_FIELD_NUMBER: _ClassVar[int]
        variable: int
        gradient: int
        use: int
        def __init__(self, variable: _Optional[int] = ..., gradient: _Optional[int] = ..., use: _Optional[int] = ...) -> None: ...
    class Rule(_message.Message):
        __slots__ = ("type", "inputs", "outputs", "attrs", "digest", "overridden")
        TYPE_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        ATTRS_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        OVERRIDDEN_FIELD_NUMBER: _ClassVar[int]
        type: OpType
        inputs: _containers.RepeatedScalarFieldContainer[int]
        outputs: _containers.RepeatedScalarFieldContainer[int]
        attrs: _containers.RepeatedCompositeFieldContainer[Attribute]
        digest: str
        overridden: bool
        def __init__(self, type: _Optional[_Union[OpType, _Mapping]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ..., attrs: _Optional[_Iterable[_Union[Attribute, _Mapping]]] = ..., digest: _Optional[str] = ..., overridden: bool = ...) -> None: ...
    class Decision(_message.Message):
        __slots__ = ("kind", "op", "added", "reason")
        KIND_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        ADDED_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        kind: str
        op: int
        added: _containers.RepeatedScalarFieldContainer[int]
        reason: str
        def __init__(self, kind: _Optional[str] = ..., op: _Optional[int] = ..., added: _Optional[_Iterable[int]] = ..., reason: _Optional[str] = ...) -> None: ...
    LOSS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REACH_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    loss: int
    block: int
    source: Source
    reach: _containers.RepeatedScalarFieldContainer[int]
    path: _containers.RepeatedScalarFieldContainer[int]
    gradients: _containers.RepeatedCompositeFieldContainer[BackwardPass.Gradient]
    contributions: _containers.RepeatedCompositeFieldContainer[BackwardPass.Gradient]
    rules: _containers.RepeatedCompositeFieldContainer[BackwardPass.Rule]
    log: _containers.RepeatedCompositeFieldContainer[BackwardPass.Decision]
    superseded: bool
    def __init__(self, loss: _Optional[int] = ..., block: _Optional[int] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., reach: _Optional[_Iterable[int]] = ..., path: _Optional[_Iterable[int]] = ..., gradients: _Optional[_Iterable[_Union[BackwardPass.Gradient, _Mapping]]] = ..., contributions: _Optional[_Iterable[_Union[BackwardPass.Gradient, _Mapping]]] = ..., rules: _Optional[_Iterable[_Union[BackwardPass.Rule, _Mapping]]] = ..., log: _Optional[_Iterable[_Union[BackwardPass.Decision, _Mapping]]] = ..., superseded: bool = ...) -> None: ...
