// The dialect, its enumerations and its types.

#ifndef NEB_BASE_TD
#define NEB_BASE_TD

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Neb_Dialect : Dialect {
  let name = "neb";
  let cppNamespace = "::neb";
  let summary = "Training programs that span several clouds";
  let description = [{
    Tensors have static shapes and broadcasts are explicit. Integers are signed and wrap round.
    `f16` and `bf16` are for storage: they can be moved and converted, not computed with. `f64`
    serves constant folding and gradient checks.

    What an op always has is an argument of that op. The few notes that passes leave on any op are
    listed, with their types, in `ir/Notes.h`. Any other `neb.*` attribute is an error.
  }];
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
}

// A misspelt argument would otherwise pass for a note, and be ignored.
def Neb_HasKnownAttrs : PredOpTrait<"it has only its own attributes, and notes with a prefix", CPred<[{
  ::llvm::all_of($_op.getDiscardableAttrs(),
                 [](::mlir::NamedAttribute note) { return note.getName().strref().contains('.'); })
}]>>;

class Neb_Op<string mnemonic, list<Trait> traits = []>
    : Op<Neb_Dialect, mnemonic, !listconcat(traits, [Neb_HasKnownAttrs])>;

// Each case is written as [C++ name, keyword].
class Neb_Enum<string name, string summary, list<list<string>> cases>
    : I32EnumAttr<name, summary,
                  !foreach(i, !range(cases), I32EnumAttrCase<cases[i][0], i, cases[i][1]>)> {
  let cppNamespace = "::neb";
}

def Neb_UnaryKind : Neb_Enum<"UnaryKind", "function of one element", [
  ["Neg", "neg"], ["Abs", "abs"], ["Sign", "sign"], ["Not", "not"], ["Floor", "floor"],
  ["Ceil", "ceil"], ["Round", "round"], ["Exp", "exp"], ["Expm1", "expm1"], ["Log", "log"],
  ["Log1p", "log1p"], ["Sqrt", "sqrt"], ["Rsqrt", "rsqrt"], ["Sin", "sin"], ["Cos", "cos"],
  ["Tanh", "tanh"], ["Erf", "erf"], ["Sigmoid", "sigmoid"]]>;

def Neb_BinaryKind : Neb_Enum<"BinaryKind", "function of two elements", [
  ["Add", "add"], ["Sub", "sub"], ["Mul", "mul"], ["Div", "div"], ["Rem", "rem"], ["Pow", "pow"],
  ["Max", "max"], ["Min", "min"], ["And", "and"], ["Or", "or"], ["Xor", "xor"], ["Shl", "shl"],
  ["Shr", "shr"]]>;

def Neb_Predicate : Neb_Enum<"Predicate", "comparison", [
  ["Eq", "eq"], ["Ne", "ne"], ["Lt", "lt"], ["Le", "le"], ["Gt", "gt"], ["Ge", "ge"]]>;

def Neb_ReduceKind : Neb_Enum<"ReduceKind", "reduction", [
  ["Sum", "sum"], ["Prod", "prod"], ["Max", "max"], ["Min", "min"]]>;

def Neb_ScatterKind : Neb_Enum<"ScatterKind", "way to combine an update", [
  ["Add", "add"], ["Mul", "mul"], ["Max", "max"], ["Min", "min"], ["Replace", "replace"]]>;

def Neb_DataAccess : Neb_Enum<"DataAccess", "right to the raw data", [
  ["None", "none"], ["Shared", "shared"], ["Owner", "owner"]]>;

def Neb_VariableKind : Neb_Enum<"VariableKind", "kind of variable", [
  ["Weight", "weight"], ["Frozen", "frozen"], ["Buffer", "buffer"], ["State", "state"],
  ["Accumulator", "accumulator"], ["Table", "table"]]>;

def Neb_Storage : Neb_Enum<"Storage", "way to hold a variable's values", [
  ["Exact", "exact"], ["Rounded", "rounded"], ["WithRoundedCopy", "with_rounded_copy"],
  ["AsFiled", "as_filed"], ["Int8", "int8"], ["Int4", "int4"]]>;

def Neb_Sharding : Neb_Enum<"Sharding", "way to share a variable among replicas", [
  ["Replicated", "replicated"], ["Sliced", "sliced"]]>;

def Neb_FactorRole : Neb_Enum<"FactorRole", "part that a rewrite gives a weight", [
  ["LoraA", "lora_A"], ["LoraB", "lora_B"], ["LoraATransposed", "lora_A_T"],
  ["LoraBTransposed", "lora_B_T"], ["SvdLeft", "svd_left"], ["SvdMiddle", "svd_middle"],
  ["SvdRight", "svd_right"]]>;

def Neb_GraphMode : Neb_Enum<"GraphMode", "purpose of a graph", [
  ["Forward", "forward"], ["Train", "train"], ["Eval", "eval"], ["Update", "update"],
  ["Survey", "survey"], ["Tally", "tally"]]>;

def Neb_SurveyKind : Neb_Enum<"SurveyKind", "rows that a survey looks at", [
  ["Step", "step"], ["Evaluation", "evaluation"], ["TrainAtStart", "train_at_start"],
  ["EvalAtStart", "eval_at_start"]]>;

def Neb_InputRole : Neb_Enum<"InputRole", "source of an input", [
  ["Data", "data"], ["Mask", "mask"], ["Batch", "batch"], ["Setting", "setting"]]>;

def Neb_Phase : Neb_Enum<"Phase", "part of a step", [
  ["Forward", "forward"], ["InputGradient", "input_gradient"],
  ["WeightGradient", "weight_gradient"], ["Norm", "norm"], ["Update", "update"],
  ["Evaluation", "evaluation"]]>;

def Neb_LossKind : Neb_Enum<"LossKind", "loss", [
  ["CrossEntropy", "cross_entropy"], ["Mse", "mse"], ["Output", "output"]]>;

def Neb_OptimizerKind : Neb_Enum<"OptimizerKind", "optimizer", [
  ["AdamW", "adamw"], ["Sgd", "sgd"], ["AdamW8Bit", "adamw8bit"]]>;

def Neb_ScheduleKind : Neb_Enum<"ScheduleKind", "order of a step's stages", [
  ["Auto", "auto"], ["Blocking", "blocking"], ["GPipe", "gpipe"],
  ["OneForwardOneBackward", "one_forward_one_backward"]]>;

def Neb_Tensor : StaticShapeTensorOf<[I1, I8, I32, I64, F16, BF16, F32, F64]>;
def Neb_ComputeTensor : StaticShapeTensorOf<[I1, I8, I32, I64, F32, F64]>;
def Neb_NumberTensor : StaticShapeTensorOf<[I8, I32, I64, F32, F64]>;
def Neb_FloatTensor : StaticShapeTensorOf<[F32, F64]>;
def Neb_IndexTensor : StaticShapeTensorOf<[I32, I64]>;
def Neb_BoolTensor : StaticShapeTensorOf<[I1]>;
def Neb_KeyTensor : StaticShapeTensorOf<[I32]>;

def Neb_NaturalAttr : ConfinedAttr<I64Attr, [IntNonNegative]> {
  let returnType = "int64_t";
  let convertFromStorage = "$_self.getInt()";
}

defvar Neb_AxisAttr = Neb_NaturalAttr;

def Neb_CountAttr : ConfinedAttr<I64Attr, [IntPositive]> {
  let returnType = "int64_t";
  let convertFromStorage = "$_self.getInt()";
}

def Neb_RealAttr : TypedAttrBase<F64, "FloatAttr",
    And<[CPred<"::llvm::isa<::mlir::FloatAttr>($_self)">,
         CPred<"::llvm::cast<::mlir::FloatAttr>($_self).getType().isF64()">]>,
    "64-bit float attribute"> {
  let storageType = "::mlir::FloatAttr";
  let returnType = "double";
  let convertFromStorage = "$_self.getValueAsDouble()";
}

// An op without effects, from tensors to tensors.
class Neb_TensorOp<string mnemonic, list<Trait> traits = []>
    : Neb_Op<mnemonic, !listconcat([Pure], traits)> {
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

#endif // NEB_BASE_TD
