#include "frontends/onnx/OnnxModel.h"

#include "frontends/onnx/GraphImporter.h"
#include "frontends/onnx/Operators.h"
#include "support/Names.h"

using namespace mlir;

namespace neb {

using namespace onnx_import;

struct OnnxModel::Contents {
  /// Reads all that `file` declares.
  Status describe(const CheckpointPlace &checkpoint);
  Result<std::vector<std::string>> chooseOutputs(const OnnxImportOptions &options) const;
  Result<GraphOp> createGraph(ModuleOp module, StringRef name,
                              const OnnxImportOptions &options) const;

  tl::unexpected<Error> inFile(const Error &error) const {
    return badInput("{}: {}", file.path().string(), error.message);
  }

  ModelFile file;
  Initializers initializers;
  std::vector<OnnxPort> inputs, outputs;
};

namespace {

Result<OnnxPort> describePort(const onnx::ValueInfoProto &value, bool isInput) {
  // An output may leave even its type to inference.
  if (!isInput && value.type().value_case() == onnx::TypeProto::VALUE_NOT_SET)
    return OnnxPort{value.name()};
  if (!value.type().has_tensor_type())
    return badInput("a sequence, map or optional is not supported; it must be a tensor");
  const onnx::TypeProto::Tensor &tensor = value.type().tensor_type();
  if (isInput && !tensor.has_shape())
    return badInput("it has no shape; export the model with the inputs' axes declared");
  NEB_ASSIGN(DType dtype, importDType(tensor.elem_type()));
  if (!isInput && dtype == DType::F64)
    return badInput("the element type double is not supported for an output, since Nebula computes "
                    "in 32 bits; convert the model to float");
  OnnxPort port{.name = value.name(), .dtype = dtype, .denotation = value.type().denotation()};
  for (auto [index, axis] : llvm::enumerate(tensor.shape().dim())) {
    // Some exporters write -1 or "?" for an axis that has no name.
    if (axis.has_dim_value() && axis.dim_value() >= 0)
      port.shape.push_back({axis.dim_value()});
    else if (axis.dim_param().empty() || axis.dim_param() == "?")
      port.shape.push_back({std::nullopt, fmt::format("{}.{}", value.name(), index)});
    else
      port.shape.push_back({std::nullopt, axis.dim_param()});
  }
  return port;
}

VariableKind kindOf(const OnnxVariable &variable) {
  if (variable.isFrozen)
    return VariableKind::Frozen;
  return variable.isWeight ? VariableKind::Weight : VariableKind::Buffer;
}

} // namespace

Status OnnxModel::Contents::describe(const CheckpointPlace &checkpoint) {
  if (int64_t opset = findStandardOpset(file.model().opset_import()).value_or(0);
      opset > kNewestOpset)
    return badInput("opset {} is not supported; export with opset {} or lower", opset,
                    kNewestOpset);
  llvm::StringSet<> initialized;
  for (const onnx::TensorProto &initializer : file.graph().initializer())
    initialized.insert(initializer.name());

  for (const onnx::ValueInfoProto &value : file.graph().input()) {
    // Older files list the initializers among the inputs.
    if (!initialized.insert(value.name()).second)
      continue;
    Result<OnnxPort> port = describePort(value, /*isInput=*/true);
    if (!port)
      return badInput("input \"{}\": {}", value.name(), port.error().message);
    if (isBatchInput(value.name()))
      return badInput("the input name \"{}\" is reserved; rename it", value.name());
    inputs.push_back(std::move(*port));
  }
  for (const onnx::ValueInfoProto &value : file.graph().output()) {
    Result<OnnxPort> port = describePort(value, /*isInput=*/false);
    if (!port)
      return badInput("output \"{}\": {}", value.name(), port.error().message);
    outputs.push_back(std::move(*port));
  }
  if (outputs.empty())
    return badInput("the model has no outputs");
  NEB_ASSIGN(initializers, Initializers::classify(file, checkpoint));
  return {};
}

Result<std::vector<std::string>>
OnnxModel::Contents::chooseOutputs(const OnnxImportOptions &options) const {
  std::vector<std::string> all;
  for (const OnnxPort &output : outputs)
    if (!llvm::is_contained(all, output.name))
      all.push_back(output.name);
  for (const std::string &name : options.outputs)
    if (!llvm::is_contained(all, name))
      return badInput("the model has no output \"{}\"{}", name, suggestNearest(name, all));
  return options.outputs.empty() ? all : options.outputs;
}

Result<GraphOp> OnnxModel::Contents::createGraph(ModuleOp module, StringRef name,
                                                 const OnnxImportOptions &options) const {
  auto ops = OpBuilder::atBlockEnd(module.getBody());
  int64_t rows = 1;
  std::string rowSymbol;
  if (!inputs.empty() && !inputs.front().shape.empty()) {
    NEB_ASSIGN(Shape shape, resolveShape(inputs.front(), options));
    rows = shape.front();
    rowSymbol = inputs.front().shape.front().symbol;
  }
  NamedAttrList lengths;
  for (const auto &[symbol, size] : options.axisSizes)
    if (symbol != rowSymbol)
      lengths.set(symbol, ops.getI64IntegerAttr(size));
  Location loc = NameLoc::get(ops.getStringAttr(file.path().string()));
  return GraphOp::create(ops, loc, GraphMode::Forward, name, rows,
                         lengths.empty() ? nullptr : lengths.getDictionary(ops.getContext()));
}

OnnxModel::OnnxModel(std::unique_ptr<Contents> contents) : contents(std::move(contents)) {}
OnnxModel::OnnxModel(OnnxModel &&) noexcept = default;
OnnxModel &OnnxModel::operator=(OnnxModel &&) noexcept = default;
OnnxModel::~OnnxModel() = default;

Result<OnnxModel> OnnxModel::open(const std::filesystem::path &path,
                                  const CheckpointPlace &checkpoint) {
  auto contents = std::make_unique<Contents>();
  NEB_ASSIGN(contents->file, ModelFile::read(path));
  if (Status described = contents->describe(checkpoint); !described)
    return contents->inFile(described.error());
  return OnnxModel(std::move(contents));
}

const std::vector<OnnxPort> &OnnxModel::inputs() const { return contents->inputs; }
const std::vector<OnnxPort> &OnnxModel::outputs() const { return contents->outputs; }

const std::vector<OnnxVariable> &OnnxModel::variables() const {
  return contents->initializers.variables();
}

const OnnxVariable *OnnxModel::findVariable(StringRef name) const {
  return contents->initializers.findVariable(name);
}

bool OnnxModel::suitsLargeMicroBatches() const {
  constexpr int64_t kLeastExpertSide = 16;
  auto holdsExperts = [](const OnnxVariable &variable) {
    const std::vector<int64_t> &shape = variable.spec.shape;
    return shape.size() == 3 && shape[0] > 1 && std::min(shape[1], shape[2]) >= kLeastExpertSide;
  };
  return llvm::any_of(variables(), holdsExperts) ||
         llvm::any_of(contents->file.graph().node(), [](const onnx::NodeProto &node) {
           return node.op_type() == kWholeBatchFunction;
         });
}

std::vector<std::filesystem::path> OnnxModel::files() const {
  std::vector<std::filesystem::path> files = {contents->file.path()};
  for (const onnx::TensorProto &initializer : contents->file.graph().initializer()) {
    const auto &range = contents->initializers.findTensor(initializer.name())->fileRange();
    if (range && !llvm::is_contained(files, range->file))
      files.push_back(range->file);
  }
  return files;
}

const std::vector<SharedInitializer> &OnnxModel::sharedInitializers() const {
  return contents->initializers.shared();
}

void OnnxModel::settleSharedInitializers(
    llvm::function_ref<bool(const SharedInitializer &)> isTied) {
  contents->initializers.settleShared(isTied);
}

void OnnxModel::declareVariables(ModuleOp module) const {
  auto ops = OpBuilder::atBlockEnd(module.getBody());
  for (const OnnxVariable &variable : variables()) {
    auto type = RankedTensorType::get(variable.spec.shape,
                                      importElementType(variable.spec.dtype, ops.getContext()));
    auto op = VariableOp::create(ops, NameLoc::get(ops.getStringAttr(variable.name)),
                                 kindOf(variable), variable.name, type);
    op.setFresh(variable.isFresh || variable.isHead);
    if (variable.fileType == DType::F16 || variable.fileType == DType::BF16)
      op.setFileType(variable.fileType == DType::F16 ? Type(ops.getF16Type()) : ops.getBF16Type());
  }
}

Result<GraphOp> OnnxModel::importGraph(ModuleOp module, StringRef name,
                                       const OnnxImportOptions &options) const {
  Result<std::vector<std::string>> outputs = contents->chooseOutputs(options);
  if (!outputs)
    return contents->inFile(outputs.error());
  Result<GraphOp> graph = contents->createGraph(module, name, options);
  if (!graph)
    return contents->inFile(graph.error());
  Status imported = GraphImporter(contents->file, contents->initializers, options, *graph)
                        .run(inputs(), *outputs);
  if (imported)
    return graph;
  graph->erase();
  return contents->inFile(imported.error());
}

Status OnnxModel::streamVariable(const std::string &name, const ByteSink &sink) const {
  const StoredTensor *tensor = contents->initializers.findTensor(name);
  if (!tensor)
    return systemFailure("{} has no initializer \"{}\"", contents->file.path().string(), name);
  Status fromSink;
  Status streamed =
      tensor->stream(tensor->spec().elements(), [&](auto piece) { return fromSink = sink(piece); });
  if (streamed || !fromSink)
    return fromSink;
  return badInput("{}: initializer \"{}\": {}", contents->file.path().string(), name,
                  streamed.error().message);
}

} // namespace neb
