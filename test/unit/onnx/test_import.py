"""What the importer accepts, decides and refuses, beyond single operators."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

RANDOM = np.random.default_rng(0)
ROW_KEYS = {"row_keys": np.array([5, 6, 7, 8], np.int32)}


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def parse(text, *, opset=18, metadata=None, **initializers):
    model = onnx.parser.parse_model(f'<opset_import: ["": {opset}, "local": 1]> main {text}')
    for name, values in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    helper.set_model_props(model, {key: json.dumps(v) for key, v in (metadata or {}).items()})
    return model


def linear(weight, **options):
    return parse("(float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=weight, **options)


# Weights and buffers


def rotary_table(function):
    return function(np.outer(np.arange(4), 100.0 ** -(np.arange(4) / 4))).astype(np.float32)


@pytest.mark.parametrize(
    ("values", "trains"),
    [
        pytest.param(floats(4, 4), True, id="random"),
        pytest.param(np.ones(4, np.float32), True, id="fresh scale"),
        pytest.param(np.zeros((4, 4), np.float32), True, id="fresh adapter"),
        pytest.param(np.eye(4, dtype=np.float32), True, id="identity"),
        pytest.param(floats(4, 4) * np.float32([[0], [1], [1], [1]]), True, id="padding row"),
        pytest.param(np.float32(0.5), False, id="scalar"),
        pytest.param(np.float32([0.5]), False, id="one scale"),
        pytest.param(np.tril(np.ones((4, 4), np.float32)), False, id="mask of ones"),
        pytest.param(np.triu(np.full((4, 4), -1e4, np.float32), 1), False, id="additive mask"),
        pytest.param(np.float32([1, 0.1, 0.01, 0.001]), False, id="frequencies"),
        pytest.param(rotary_table(np.cos), False, id="cosines"),
        pytest.param(rotary_table(np.sin), False, id="sines"),
    ],
)
def test_values_tell_weights_from_buffers(run_onnx, values, trains):
    x = floats(4, 4)
    outcome = run_onnx(parse("(float[4, 4] x) => (float y) { y = Mul(x, t) }", t=values), {"x": x})
    outcome.assert_matches({"y": x * values}, rtol=1e-6)
    assert outcome.variables("weight") == ({"t"} if trains else set())


def test_uses_tell_weights_from_buffers(run_onnx):
    model = parse(
        """(float[N, 9] x) => (float[N, 1] y) {
            normal = BatchNormalization(x, scale, shift, mean, variance)
            isHigh = Greater(normal, threshold)
            kept = Where(isHigh, normal, fill)
            product = MatMul(kept, w)
            y = Add(product, bias)
        }""",
        **{name: floats(9) for name in ["scale", "shift", "mean", "threshold"]},
        variance=1 + floats(9) ** 2,
        fill=np.zeros(9, np.float32),
        w=floats(9, 1),
        bias=floats(1),
    )
    outcome = run_onnx(model, {"x": floats(2, 9)})
    assert outcome.variables("weight") == {"scale", "shift", "w", "bias"}
    assert outcome.variables("buffer") == {"mean", "variance", "threshold", "fill"}


def test_metadata_names_the_weights_and_padding_rows(run_onnx):
    model = parse(
        """(int64[N] ids) => (float[N, 9] y) {
            rows = Gather(table, ids)
            shifted = Add(rows, offset)
            y = Mul(shifted, temperature)
        }""",
        table=floats(5, 9),
        offset=floats(9),
        temperature=np.float32(2),
        metadata={"nebula.weights": ["table", "temperature"], "nebula.padding_rows": {"table": 1}},
    )
    outcome = run_onnx(model, {"ids": np.array([1, 4])})
    assert outcome.variables("weight") == {"table", "temperature"}
    assert outcome.variables("buffer") == {"offset"}
    assert "padding_index = 1" in outcome.lines("gather")[0]


@pytest.mark.parametrize("declared", [{}, {"nebula.weights": ["b"]}])
def test_metadata_freezes_weights(run_onnx, declared):
    model = parse(
        "(float[N, 3] x) => (float y) { y = Gemm(x, w, b) }",
        w=floats(3, 2),
        b=floats(2),
        metadata={"nebula.frozen_weights": ["w"], **declared},
    )
    outcome = run_onnx(model, {"x": floats(1, 3)})
    assert (outcome.variables("frozen"), outcome.variables("weight")) == ({"w"}, {"b"})


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"nebula.weights": ["v"]}, 'lists "v", which is not a float initializer'),
        ({"nebula.frozen_weights": ["v"]}, 'nebula.frozen_weights lists "v", which is not a float'),
        ({"nebula.weights": {"w": 1}}, "nebula.weights is malformed"),
        ({"nebula.padding_rows": {"w": 3}}, 'names row 3 of "w", but there is no such row'),
    ],
)
def test_wrong_metadata_is_refused(run_onnx, metadata, message):
    assert message in run_onnx(linear(floats(3, 2), metadata=metadata), {}).refusal


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("raw", [True, False])
def test_weights_of_every_float_type_become_f32(run_onnx, dtype, raw):
    x, weight = floats(2, 3), floats(3, 2).astype(dtype)
    model = linear(weight)
    if not raw:
        stored = model.graph.initializer[0]
        stored.CopyFrom(helper.make_tensor("w", stored.data_type, weight.shape, weight.flatten()))
    run_onnx(model, {"x": x}).assert_matches({"y": x @ weight.astype(np.float32)}, rtol=1e-5)


def test_a_weight_of_several_pieces_streams_whole(run_onnx):
    table = floats(2**19 + 1, 4).astype(np.float16)
    ids = np.array([0, 2**18 - 1, 2**18, 2**19])
    model = parse("(int64[N] ids) => (float y) { y = Gather(table, ids) }", table=table)
    run_onnx(model, {"ids": ids}).assert_matches({"y": table[ids].astype(np.float32)})


# External data


def save_with_external_data(folder, location, offset=0):
    """Saves a model whose weight is at `location`, and returns its path and the weight."""
    weight = floats(3, 2)
    model = linear(weight)
    set_external_data(model.graph.initializer[0], location, offset, weight.nbytes)
    model.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", weight


def test_external_data_loads_from_beyond_4_gb(run_onnx, tmp_path):
    path, weight = save_with_external_data(tmp_path, "weights", offset=2**32 + 3)
    with (tmp_path / "weights").open("wb") as sparse:
        sparse.seek(2**32 + 3)
        sparse.write(weight.tobytes())
    x = floats(2, 3)
    run_onnx(path, {"x": x}).assert_matches({"y": x @ weight}, rtol=1e-5)


@pytest.mark.parametrize("location", ["../weights", "sub/../../weights", "{root}/weights", ""])
def test_external_data_outside_the_folder_is_refused(run_onnx, tmp_path, location):
    path, weight = save_with_external_data(tmp_path / "model", location.format(root=tmp_path))
    (tmp_path / "weights").write_bytes(weight.tobytes())
    assert "is not inside the model's folder" in run_onnx(path, {}).refusal


def test_links_work_as_in_the_hub_cache_and_lead_nowhere_else(run_onnx, tmp_path):
    blob, weight = save_with_external_data(tmp_path / "blobs", "weights")
    (tmp_path / "blobs/0af3").write_bytes(weight.tobytes())
    (tmp_path / "private").write_bytes(weight.tobytes())
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(blob)
    x = floats(2, 3)

    (snapshot / "weights").symlink_to("../blobs/0af3")
    run_onnx(snapshot / "model.onnx", {"x": x}).assert_matches({"y": x @ weight}, rtol=1e-5)

    (snapshot / "weights").unlink()
    (snapshot / "weights").symlink_to("../private")
    assert "outside the model's folder" in run_onnx(snapshot / "model.onnx", {"x": x}).refusal


def test_missing_or_short_external_data_is_refused(run_onnx, tmp_path):
    path, _ = save_with_external_data(tmp_path, "weights")
    assert 'initializer "w": cannot read its external data' in run_onnx(path, {}).refusal
    (tmp_path / "weights").write_bytes(bytes(10))
    assert "is cut short at 10 bytes" in run_onnx(path, {}).refusal


# Operators


def test_softmax_at_opset_11_merges_the_later_axes(run_onnx):
    x = floats(2, 3, 4)
    model = parse("(float[2, 3, 4] x) => (float y) { y = Softmax(x) }", opset=11)
    expected = np.exp(x) / np.exp(x).sum(axis=(1, 2), keepdims=True)
    run_onnx(model, {"x": x}).assert_matches({"y": expected}, rtol=1e-5)


@pytest.mark.parametrize("shape", [(4, 500), (12, 200), (1, 3000), (3, 4, 200)])
def test_dropout_drops_its_ratio_and_reports_its_mask(run_onnx, shape):
    model = parse(
        f"""(float[4] rows, float{list(shape)} x) => (float y, bool mask, float other) {{
            y, mask = Dropout(x, ratio, training)
            other = Dropout(x, ratio, training)
        }}""",
        ratio=np.float32(0.25),
        training=True,
    )
    inputs = {"rows": floats(4), "x": floats(*shape)}
    outcome = run_onnx(model, inputs | ROW_KEYS)
    mask = outcome.imported["mask"]
    assert mask.mean() == pytest.approx(0.75, abs=0.04)
    outcome.assert_matches({"y": inputs["x"] * mask / 0.75}, rtol=1e-6)
    assert not np.array_equal(outcome.imported["y"], outcome.imported["other"])
    # Evaluation imports the same file without dropout.
    run_onnx(model, inputs).assert_matches({"y": inputs["x"], "mask": np.ones(shape, bool)})


def test_a_row_that_is_masked_whole_stays_finite(run_onnx):
    model = parse(
        "(float[1, 1, 2, 4] x, bool[2, 2] mask) => (float y) { y = Attention(x, x, x, mask) }",
        opset=23,
    )
    x = floats(1, 1, 2, 4)
    outcome = run_onnx(model, {"x": x, "mask": np.array([[False, False], [False, True]])})
    outcome.assert_matches({"y": x * np.float32([[0], [1]])}, rtol=1e-6)
    assert outcome.count("attention") == 1


FUTURE = np.triu(np.ones((5, 5), np.float32), 1)
LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize(
    "masking",
    [
        """padding = Sub(one, real)
        bias = Mul(padding, lowest)
        isPast = Equal(future, zero)
        past = Where(isPast, scores, lowest)
        masked = Add(past, bias)""",
        """causal = Mul(future, lowest)
        sum = Add(causal, real)
        isPadding = Equal(sum, zero)
        bias = Where(isPadding, lowest, causal)
        masked = Add(scores, bias)""",
        """past = Sub(one, future)
        visible = Mul(past, real)
        hidden = Sub(one, visible)
        bias = Mul(hidden, lowest)
        sum = Add(scores, bias)
        masked = Max(sum, lowest)""",
    ],
    ids=["filled then added", "padding filled into causal", "multiplied"],
)
def test_causal_masks_of_older_exports_are_found(run_onnx, masking):
    model = parse(
        f"""(float[2, 2, 5, 4] x, float[2, 1, 1, 5] real) => (float y) {{
            keys = Transpose <perm = [0, 1, 3, 2]> (x)
            scores = MatMul(x, keys)
            {masking}
            probabilities = Softmax(masked)
            y = MatMul(probabilities, x)
        }}""",
        future=FUTURE,
        lowest=LOWEST,
        zero=np.float32(0),
        one=np.float32(1),
    )
    x, real = floats(2, 2, 5, 4), np.float32([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]])[:, None, None]
    weights = np.exp(x @ x.swapaxes(2, 3)) * (1 - FUTURE) * real
    outcome = run_onnx(model, {"x": x, "real": real})
    outcome.assert_matches({"y": weights / weights.sum(-1, keepdims=True) @ x}, atol=1e-5)
    assert "causal" in outcome.lines("attention")[0]
    assert outcome.ir.count("x5x5xf32>") == 2, "only the bias's broadcast and its use are square"


def test_functions_nest_with_attributes_defaults_and_overloads(run_onnx):
    model = parse(
        """(float[N] x) => (float given, float fallback, float negated) {
            given = local.Twice <slope = 0.5> (x)
            fallback = local.Twice(x)
            negated = local.Twice:negate(x)
        }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope: float = 0.1> (a) => (b) {
            once = local.Leak <alpha: float = @slope> (a)
            b = local.Leak <alpha: float = @slope> (once)
        }
        <domain: "local", overload: "negate", opset_import: ["": 18]>
        Twice (a) => (b) { b = Neg(a) }
        <domain: "local", opset_import: ["": 18]>
        Leak <alpha> (a, floor) => (b) {
            leaked = LeakyRelu <alpha: float = @alpha> (a)
            b = Clip(leaked, floor)
        }"""
    )
    x = np.float32([-8, 8])
    expected = {"given": [-2, 8], "fallback": [-0.08, 8], "negated": [8, -8]}
    run_onnx(model, {"x": x}).assert_matches(
        {name: np.float32(values) for name, values in expected.items()}, rtol=1e-6
    )


def test_a_branch_on_a_length_differs_between_buckets(run_onnx):
    model = parse(
        """(float[N] x) => (float y) {
            length = Size(x)
            isLong = Greater(length, limit)
            y = If(isLong) <
                then_branch = long () => (float z) { z = Mul(x, w) },
                else_branch = short () => (float z) <float step = {1.0}> { z = Add(x, step) }
            >
        }""",
        limit=np.int64(2),
        w=np.float32([2, 3, 4]),
    )
    run_onnx(model, {"x": np.float32([1, 1])}).assert_matches({"y": np.float32([2, 2])})
    outcome = run_onnx(model, {"x": np.float32([1, 1, 1])})
    outcome.assert_matches({"y": np.float32([2, 3, 4])})
    assert outcome.variables("weight") == {"w"}


def test_tile_may_repeat_nothing(run_onnx):
    model = parse("(float[2, 1] x) => (float y) { y = Tile(x, counts) }", counts=[0, 3])
    run_onnx(model, {"x": floats(2, 1)}).assert_matches({"y": floats(0, 3)})


def test_sequences_dissolve(run_onnx):
    model = parse(
        """(float[2, 3] x) => (float joined, float stacked, int64 count) {
            columns = SplitToSequence <axis = 1, keepdims = 0> (x)
            last = SequenceAt(columns, minusOne)
            longer = SequenceInsert(columns, last, zero)
            stacked = ConcatFromSequence <axis = 0, new_axis = 1> (longer)
            count = SequenceLength(longer)
            pair = SequenceConstruct(x, x)
            same = Identity(pair)
            none = SequenceEmpty()
            first = SequenceAt(same, zero)
            one = SequenceInsert(none, first)
            joined = ConcatFromSequence <axis = 0> (one)
        }""",
        minusOne=np.int64(-1),
        zero=np.int64(0),
    )
    x = floats(2, 3)
    run_onnx(model, {"x": x}).assert_matches(
        {"joined": x, "stacked": x.T[[2, 0, 1, 2]], "count": np.int64(4)}
    )


def random_einsum(random):
    sizes = {label: int(random.integers(1, 4)) for label in "abcde"}
    ellipsis = random.random() < 0.3
    terms = ["".join(random.choice(list(sizes), random.integers(0, 4))) for _ in range(3)]
    terms = terms[: random.integers(1, 4)]
    operands = []
    for term in terms:
        leading = [2, random.choice([1, 3])][random.integers(0, 3) :] if ellipsis else []
        operands.append(floats(*leading, *(sizes[label] for label in term)))
    prefix = "..." if ellipsis else ""
    equation = ", ".join(prefix + term for term in terms)
    if random.random() < 0.8:
        kept = [label for label in sorted(set("".join(terms))) if random.random() < 0.6]
        equation += f" -> {prefix}{''.join(random.permutation(kept))}"
    return equation, operands


def test_einsum_matches_numpy(run_onnx):
    for seed in range(150):
        equation, operands = random_einsum(np.random.default_rng(seed))
        inputs = {f"x{i}": operand for i, operand in enumerate(operands)}
        model = parse("() => (float y) { y = Einsum() }")
        model.graph.node[0].input.extend(inputs)
        model.graph.node[0].attribute.append(helper.make_attribute("equation", equation))
        for name, operand in inputs.items():
            model.graph.input.append(helper.make_tensor_value_info(name, 1, operand.shape))
        expected = {"y": np.asarray(np.einsum(equation, *operands))}
        run_onnx(model, inputs).assert_matches(expected, atol=1e-4, err_msg=equation)


# Damaged files


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "this is not an ONNX model"),
        (b"PK\x03\x04 a PyTorch checkpoint", "this is not an ONNX model"),
        (linear(floats(3, 2)).SerializeToString()[:40], "or it is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
    ],
    ids=["empty", "zip", "cut", "pointer"],
)
def test_other_files_are_refused(run_onnx, contents, message):
    assert message in run_onnx(contents, {}).refusal


def test_an_initializer_of_the_wrong_length_is_refused(run_onnx):
    model = linear(floats(3, 2))
    model.graph.initializer[0].dims[0] = 4
    assert "holds 24 bytes where its shape [4, 2] needs 32" in run_onnx(model, {}).refusal
