"""Seeded random models: wrong ones never crash the importer, and simplifying changes no value."""

import numpy as np
import pytest
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 23


def make_model(nodes, inputs, constants, outputs):
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    defining = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))
        for name, values in constants.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(defining + nodes, "random", ports, results)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def random_tensor(random, dtype):
    shape = random.choice([0, 1, 2, 2, 2, 2, 2, 4], random.integers(0, 5))
    if dtype == np.int64 and random.random() < 0.6:
        shape = random.integers(1, 4, random.integers(0, 2))
    return np.asarray(random.integers(-2, 4, shape)).astype(dtype)


def random_attribute(random, name, kind):
    words = {
        "equation": ["ij,jk", "ii->i", "...a,a...->...", "a,b->c", "a..b", "ab,ab,ab->"],
        "mode": ["constant", "edge", "reflect", "wrap"],
        "reduction": ["none", "add", "mean", "sum", "max"],
    }
    extreme = [-(2**63), 2**63 - 1]
    return {
        "INT": lambda: int(random.choice([-3, -1, 0, 1, 1, 2, 7, *extreme])),
        "INTS": lambda: [int(value) for value in random.integers(-2, 3, random.integers(1, 4))],
        "FLOAT": lambda: float(random.choice([-1, 0, 0.5, np.inf, np.nan])),
        "STRING": lambda: str(random.choice(words.get(name, ["tanh"]))),
    }.get(kind, lambda: None)()


def random_node(random, schema):
    """A node with the inputs and attributes that `schema` names, but arbitrary values."""
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    inputs, constants = {}, {}
    count = random.integers(schema.min_input, max(len(schema.inputs), schema.min_input) + 1)
    names = [f"x{index}" for index in range(count)]
    for name, formal in zip(names, schema.inputs, strict=False):
        types = allowed.get(formal.type_str, [formal.type_str])
        dtype = np.int64 if "tensor(int64)" in types else np.bool_
        if "tensor(float)" in types and random.random() < 0.8:
            dtype = np.float32
        is_data = name == "x0" and random.random() < 0.8
        (inputs if is_data else constants)[name] = random_tensor(random, dtype)
    attributes = {
        name: random_attribute(random, name, attribute.type.name)
        for name, attribute in schema.attributes.items()
        if attribute.required or random.random() < 0.3
    }
    outputs = [f"y{index}" for index in range(random.integers(1, len(schema.outputs) + 1))]
    node = helper.make_node(schema.name, names, outputs, **attributes)
    return make_model([node], inputs, constants, outputs), inputs


@pytest.mark.parametrize("rounds", [12, pytest.param(400, marks=pytest.mark.soak)])
def test_arbitrary_nodes_import_or_are_refused(run_onnx, documented_operators, rounds):
    accepted = 0
    names = sorted(name for name in documented_operators if defs.has(name, OPSET))
    for index, name in enumerate(names):
        for seed in range(rounds):
            model, inputs = random_node(
                np.random.default_rng([index, seed]), defs.get_schema(name, OPSET)
            )
            outcome = run_onnx(model, inputs)
            if outcome.refusal is None:
                outcome.assert_matches(outcome.imported, rtol=1e-5, err_msg=f"{name}, seed {seed}")
                accepted += 1
            else:
                assert f"({name}): " in outcome.refusal or "is not a tensor" in outcome.refusal
    assert accepted > len(names) * rounds / 4


class RandomGraph:
    """Chains the ops that the simplifier rewrites, over inputs and constants."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.inputs = {"x": self.floats((2, 3, 4)), "y": self.floats((3, 1))}
        self.shapes = {name: values.shape for name, values in self.inputs.items()}
        steps = [self.reshape, self.transpose, self.expand, self.slice, self.gather]
        steps += [self.arithmetic, self.arithmetic, self.select, self.matmul]
        for _ in range(10):
            names = list(self.shapes)
            name = names[-1] if self.random.random() < 0.8 else self.random.choice(names)
            self.random.choice(steps)(name, self.shapes[name])

    def floats(self, shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def constant(self, values):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(values)
        return name

    def add(self, op, inputs, shape, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = tuple(map(int, shape))
        return name

    def operand(self, shape):
        """A splat, a random constant or an earlier value that broadcasts to `shape`."""
        small = [size if self.random.random() < 0.5 else 1 for size in shape]
        fitting = [name for name, other in self.shapes.items() if other in (shape, tuple(small))]
        choices = [
            self.constant(np.full(small, self.random.choice([0, 1, 2, 0.3]), np.float32)),
            self.constant(self.floats(small)),
            self.random.choice(fitting),
        ]
        return self.random.choice(choices)

    def reshape(self, name, shape):
        shape = [size for size in shape if size > 1 or self.random.random() < 0.5] or [1]
        axis = self.random.integers(len(shape))
        options = [[1, shape[axis]], [shape[axis]]]
        if shape[axis] % 2 == 0:
            options.append([2, shape[axis] // 2])
        shape[axis : axis + 1] = options[self.random.integers(len(options))]
        if len(shape) > 4 or (len(shape) > 1 and self.random.random() < 0.3):
            shape[:2] = [shape[0] * shape[1]]
        self.add("Reshape", [name, self.constant(shape)], shape)

    def transpose(self, name, shape):
        order = list(range(len(shape)))
        order = self.random.choice([order[:-2] + order[-2:][::-1], self.random.permutation(order)])
        self.add("Transpose", [name], [shape[axis] for axis in order], perm=order.tolist())

    def expand(self, name, shape):
        shape = [size if size > 1 else self.random.integers(1, 4) for size in shape]
        self.add("Expand", [name, self.constant(shape)], shape)

    def slice(self, name, shape):
        axis, step = self.random.integers(len(shape)), self.random.choice([1, 2, -1])
        start, end = self.random.integers(shape[axis]), 99 * np.sign(step)
        bounds = [self.constant([value]) for value in (start, end, axis, step)]
        length = len(range(shape[axis])[start:end:step])
        self.add("Slice", [name, *bounds], (*shape[:axis], length, *shape[axis + 1 :]))

    def gather(self, name, shape):
        axis = int(self.random.integers(len(shape)))
        indices = self.random.integers(-shape[axis], shape[axis], self.random.integers(1, 4))
        shape = (*shape[:axis], len(indices), *shape[axis + 1 :])
        self.add("Gather", [name, self.constant(indices)], shape, axis=axis)

    def arithmetic(self, name, shape):
        operands = self.random.permutation([name, self.operand(shape)]).tolist()
        self.add(self.random.choice(["Add", "Sub", "Mul", "Max"]), operands, shape)

    def select(self, name, shape):
        condition = self.add("Less", [self.operand(shape), self.operand(shape)], None)
        if self.random.random() < 0.5:
            condition = self.add("Not", [condition], None)
        self.add("Where", [condition, name, self.operand(shape)], shape)

    def matmul(self, name, shape):
        weight = self.constant(self.floats((3, shape[-1])))
        flat = self.add("Reshape", [name, self.constant([-1, shape[-1]])], None)
        result = self.add("Gemm", [flat, weight, self.constant(self.floats(3))], None, transB=1)
        self.add("Reshape", [result, self.constant([*shape[:-1], 3])], (*shape[:-1], 3))


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.soak)])
def test_simplifying_keeps_values(run_onnx, count):
    for seed in range(count):
        graph = RandomGraph(seed)
        output = graph.nodes[-1].output[0]
        model = make_model(graph.nodes, graph.inputs, graph.constants, [output])
        (expected,) = ReferenceEvaluator(model).run(None, graph.inputs)
        run_onnx(model, graph.inputs).assert_matches(
            {output: expected}, rtol=1e-4, atol=1e-4, err_msg=f"seed {seed}"
        )


@pytest.mark.parametrize("count", [300, pytest.param(3000, marks=pytest.mark.soak)])
def test_damaged_files_import_or_are_refused(run_onnx, count):
    refused = 0
    for seed in range(count):
        graph = RandomGraph(seed % 20)
        model = make_model(graph.nodes, {}, {}, [graph.nodes[-1].output[0]])
        for name, values in (graph.inputs | graph.constants).items():
            model.graph.initializer.append(numpy_helper.from_array(values, name))
        contents = bytearray(model.SerializeToString())
        random = np.random.default_rng(seed)
        # Small values make other tags, lengths and types.
        contents[random.integers(len(contents))] = random.integers(16)
        refused += run_onnx(bytes(contents), {}).refusal is not None
    assert count / 4 < refused < count
