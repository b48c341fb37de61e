// The primitive tensor ops. Every backend implements all of them.

#ifndef NEB_TENSOR_OPS_TD
#define NEB_TENSOR_OPS_TD

include "ir/Base.td"

def Neb_ConstantOp : Neb_TensorOp<"constant", [ConstantLike, AllTypesMatch<["value", "result"]>]> {
  let summary = "A tensor known at compile time";
  let arguments = (ins Builtin_DenseIntOrFPElementsAttr:$value);
  let results = (outs Neb_Tensor:$result);
  let assemblyFormat = "attr-dict $value";
  let hasVerifier = 0;
  let hasFolder = 1;
}

def Neb_IotaOp : Neb_TensorOp<"iota"> {
  let summary = "Each element's index along `axis`";
  let arguments = (ins Neb_AxisAttr:$axis);
  let results = (outs Neb_NumberTensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Neb_UnaryOp : Neb_TensorOp<"unary", [SameOperandsAndResultType]> {
  let summary = "A function of each element";
  let description = [{
    `neg`, `abs` and `sign` take any number, `not` takes integers and booleans, and the rest take
    floats. `round` takes halves to the even neighbour.
  }];
  let arguments = (ins Neb_UnaryKind:$kind, Neb_ComputeTensor:$input);
  let results = (outs Neb_ComputeTensor:$result);
  let assemblyFormat = "$kind $input attr-dict `:` type($result)";
}

def Neb_BinaryOp : Neb_TensorOp<"binary", [SameOperandsAndResultType]> {
  let summary = "A function of each pair of elements";
  let description = [{
    `and`, `or` and `xor` take integers and booleans, the shifts take integers, `pow` takes floats,
    and the rest take any number. Integer `div` rounds toward zero and `rem` has the sign of `lhs`;
    by zero, both give zero. `shr` shifts zeros in, and a shift by the type's width or more gives
    zero. `max` and `min` pass a NaN on.
  }];
  let arguments = (ins Neb_BinaryKind:$kind, Neb_ComputeTensor:$lhs, Neb_ComputeTensor:$rhs);
  let results = (outs Neb_ComputeTensor:$result);
  let assemblyFormat = "$kind $lhs `,` $rhs attr-dict `:` type($result)";
}

class Neb_HasBoolShapeOf<string value, string mask>
    : TypesMatchWith<mask # " is boolean and has the shape of " # value, value, mask,
                     "::neb::withElementType($_self, ::mlir::IntegerType::get($_self.getContext(), 1))">;

def Neb_CompareOp : Neb_TensorOp<"compare",
    [SameTypeOperands, Neb_HasBoolShapeOf<"lhs", "result">]> {
  let summary = "Compares each pair of elements";
  let description = "With a NaN, only `ne` holds. Of booleans, false is the lesser.";
  let arguments = (ins Neb_Predicate:$predicate, Neb_ComputeTensor:$lhs, Neb_ComputeTensor:$rhs);
  let results = (outs Neb_BoolTensor:$result);
  let assemblyFormat = "$predicate $lhs `,` $rhs attr-dict `:` type($lhs)";
  let hasVerifier = 0;
}

def Neb_SelectOp : Neb_TensorOp<"select",
    [AllTypesMatch<["on_true", "on_false", "result"]>, Neb_HasBoolShapeOf<"result", "condition">]> {
  let summary = "Chooses each element by a condition";
  let arguments = (ins Neb_BoolTensor:$condition, Neb_ComputeTensor:$on_true,
                       Neb_ComputeTensor:$on_false);
  let results = (outs Neb_ComputeTensor:$result);
  let assemblyFormat = "operands attr-dict `:` type($result)";
  let hasVerifier = 0;
}

def Neb_ConvertOp : Neb_TensorOp<"convert", [SameOperandsAndResultShape]> {
  let summary = "Changes the element type";
  let description = [{
    A float becomes a narrower float by rounding to nearest even, and an integer by rounding toward
    zero and saturating, with NaN as zero. An integer narrows by dropping its high bits. Anything
    but zero is true, and true is one.
  }];
  let arguments = (ins Neb_Tensor:$input);
  let results = (outs Neb_Tensor:$result);
  let hasVerifier = 0;
}

// An op whose result holds only its operands' elements.
class Neb_MovementOp<string mnemonic> : Neb_TensorOp<mnemonic, [SameOperandsAndResultElementType]> {
  let results = (outs Neb_Tensor:$result);
}

def Neb_ReshapeOp : Neb_MovementOp<"reshape"> {
  let summary = "The same elements, in row-major order, under another shape";
  let arguments = (ins Neb_Tensor:$input);
}

def Neb_TransposeOp : Neb_MovementOp<"transpose"> {
  let summary = "Axis `i` of the result is axis `permutation[i]` of the input";
  let arguments = (ins Neb_Tensor:$input, DenseI64ArrayAttr:$permutation);
}

def Neb_BroadcastOp : Neb_MovementOp<"broadcast"> {
  let summary = "Repeats the input along its axes of size one; the rank stays";
  let arguments = (ins Neb_Tensor:$input);
}

def Neb_SliceOp : Neb_MovementOp<"slice"> {
  let summary = "`result[i] = input[starts + i * steps]`, with positive steps";
  let arguments = (ins Neb_Tensor:$input, DenseI64ArrayAttr:$starts, DenseI64ArrayAttr:$steps);
}

def Neb_PadOp : Neb_MovementOp<"pad"> {
  let summary = "`result[starts + i * steps] = input[i]`, and zero elsewhere";
  let arguments = (ins Neb_Tensor:$input, DenseI64ArrayAttr:$starts, DenseI64ArrayAttr:$steps);
}

def Neb_ConcatOp : Neb_MovementOp<"concat"> {
  let summary = "Joins tensors along `axis`";
  let arguments = (ins Variadic<Neb_Tensor>:$inputs, Neb_AxisAttr:$axis);
}

def Neb_GatherOp : Neb_TensorOp<"gather", [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Takes the slices along `axis` that `indices` names";
  let description = [{
    The result has the input's shape, with that of `indices` in place of `axis`. A negative index
    counts from the end, and one that is still out of range is clamped. The slice at
    `padding_index` gets no gradient.
  }];
  let arguments = (ins Neb_Tensor:$input, Neb_IndexTensor:$indices, Neb_AxisAttr:$axis,
                       OptionalAttr<Neb_AxisAttr>:$padding_index);
  let results = (outs Neb_Tensor:$result);
}

def Neb_ScatterOp : Neb_TensorOp<"scatter",
    [AllTypesMatch<["input", "result"]>, AllElementTypesMatch<["input", "updates"]>]> {
  let summary = "Combines `updates` into the slices that a `gather` would take";
  let description = "Updates apply in row-major order of `indices`. Booleans can only be replaced.";
  let arguments = (ins Neb_ScatterKind:$kind, Neb_ComputeTensor:$input, Neb_IndexTensor:$indices,
                       Neb_ComputeTensor:$updates, Neb_AxisAttr:$axis);
  let results = (outs Neb_ComputeTensor:$result);
  let assemblyFormat = "$kind operands attr-dict `:` functional-type(operands, results)";
}

def Neb_ReduceOp : Neb_TensorOp<"reduce", [SameOperandsAndResultElementType]> {
  let summary = "Reduces `axes`, which ascend, to size one; the rank stays";
  let arguments = (ins Neb_ReduceKind:$kind, Neb_NumberTensor:$input, DenseI64ArrayAttr:$axes);
  let results = (outs Neb_NumberTensor:$result);
  let assemblyFormat = "$kind $input attr-dict `:` functional-type(operands, results)";
}

def Neb_CumsumOp : Neb_TensorOp<"cumsum", [SameOperandsAndResultType]> {
  let summary = "Running sums along `axis`, each with its own element; from the end if `reverse`";
  let arguments = (ins Neb_NumberTensor:$input, Neb_AxisAttr:$axis, UnitAttr:$reverse);
  let results = (outs Neb_NumberTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

// What a matrix product may multiply.
def Neb_FactorTensor : StaticShapeTensorOf<[BF16, F32, F64]>;

def Neb_MatmulOp : Neb_TensorOp<"matmul", [AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Matrix products over the last two axes";
  let description = [{
    `[..., M, K] x [..., K, N]` gives `[..., M, N]`. The leading axes are equal, or `rhs` has none
    and serves every matrix of `lhs`. A transpose flag swaps its operand's last two axes first.
    The result has the operands' type, except that products of `bf16` are summed and given in `f32`.
  }];
  let arguments = (ins Neb_FactorTensor:$lhs, Neb_FactorTensor:$rhs, UnitAttr:$transpose_lhs,
                       UnitAttr:$transpose_rhs);
  let results = (outs Neb_FloatTensor:$result);
}

#endif // NEB_TENSOR_OPS_TD
