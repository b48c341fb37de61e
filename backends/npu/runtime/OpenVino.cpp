#include "backends/npu/runtime/OpenVino.h"

#include "backends/npu/runtime/Library.h"

#include <dlfcn.h>

#include <sstream>

namespace neb::npu {

/// OpenVINO's `ov_shape_t`.
struct PortShape {
  int64_t rank = 0;
  int64_t *sizes = nullptr;
};

/// The functions of `openvino/c/openvino.h` that we call, declared here so that the build needs no
/// OpenVINO. Its objects are opaque. Element types have been renumbered between its releases, so
/// they are only ever read from a port and handed back.
struct Api {
  using Free = void (*)(void *);
  using Count = int (*)(void *model, size_t *count);
  using FindPort = int (*)(void *model, size_t index, void **port);
  using SetTensor = int (*)(void *request, size_t index, void *tensor);

  const char *(*lastError)();
  Free freeText, freeCore, freeModel, freeCompiled, freeRequest, freePort, freeTensor;
  int (*createCore)(void **core);
  int (*getProperty)(void *core, const char *device, const char *key, void **text);
  int (*readModel)(void *core, const char *bytes, size_t size, void *weights, void **model);
  /// The rest are `words` texts: a property's key, its value, and so on.
  int (*compileModel)(void *core, void *model, const char *device, size_t words, void **compiled,
                      ...);
  Count countInputs, countOutputs;
  FindPort findInput, findOutput;
  int (*getElementType)(void *port, int *element);
  int (*getShape)(void *port, PortShape *shape);
  int (*freeShape)(PortShape *shape);
  int (*createRequest)(void *compiled, void **request);
  int (*wrapMemory)(int element, PortShape shape, void *memory, void **tensor);
  int (*getTensorBytes)(void *tensor, size_t *bytes);
  SetTensor setInput, setOutput;
  int (*infer)(void *request);

  /// OpenVINO's messages start with a line for each source file that they passed through.
  Status check(int status) const {
    if (status == 0)
      return {};
    Handle text(const_cast<char *>(lastError()), freeText);
    std::istringstream lines(text ? static_cast<const char *>(text.get()) : "");
    std::string message;
    for (std::string line; std::getline(lines, line);)
      if (!line.empty() && !line.starts_with("Exception from "))
        message += " " + line;
    return systemFailure("OpenVINO says:{}", message.empty() ? " unknown error" : message);
  }

  /// Calls a function whose last parameter takes a new object.
  template <typename Function, typename... Arguments>
  Result<Handle> make(Free free, Function function, Arguments... arguments) const {
    void *object = nullptr;
    NEB_TRY(check(function(arguments..., &object)));
    return Handle(object, free);
  }
};

static Result<Api> loadApi() {
  NEB_ASSIGN(void *library, loadOpenVino());
  Api api = {};
  const char *missing = nullptr;
  auto find = [&]<typename Function>(Function &function, const char *name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    missing = function ? missing : name;
  };
  find(api.lastError, "ov_get_last_err_msg");
  find(api.freeText, "ov_free");
  find(api.freeCore, "ov_core_free");
  find(api.freeModel, "ov_model_free");
  find(api.freeCompiled, "ov_compiled_model_free");
  find(api.freeRequest, "ov_infer_request_free");
  find(api.freePort, "ov_output_const_port_free");
  find(api.freeTensor, "ov_tensor_free");
  find(api.createCore, "ov_core_create");
  find(api.getProperty, "ov_core_get_property");
  find(api.readModel, "ov_core_read_model_from_memory_buffer");
  find(api.compileModel, "ov_core_compile_model");
  find(api.countInputs, "ov_compiled_model_inputs_size");
  find(api.countOutputs, "ov_compiled_model_outputs_size");
  find(api.findInput, "ov_compiled_model_input_by_index");
  find(api.findOutput, "ov_compiled_model_output_by_index");
  find(api.getElementType, "ov_port_get_element_type");
  find(api.getShape, "ov_const_port_get_shape");
  find(api.freeShape, "ov_shape_free");
  find(api.createRequest, "ov_compiled_model_create_infer_request");
  find(api.wrapMemory, "ov_tensor_create_from_host_ptr");
  find(api.getTensorBytes, "ov_tensor_get_byte_size");
  find(api.setInput, "ov_infer_request_set_input_tensor_by_index");
  find(api.setOutput, "ov_infer_request_set_output_tensor_by_index");
  find(api.infer, "ov_infer_request_infer");
  if (missing)
    return badInput("this OpenVINO is too old: it lacks {}; install release 2026 or later",
                    missing);
  return api;
}

Result<OpenVino> OpenVino::open(const Target &target, int threads) {
  static const Result<Api> api = loadApi();
  if (!api)
    return tl::unexpected(api.error());
  NEB_ASSIGN(Handle core, api->make(api->freeCore, api->createCore));
  constexpr const char *kNameKey = "FULL_DEVICE_NAME";
  Result<Handle> name =
      api->make(api->freeText, api->getProperty, core.get(), target.device.c_str(), kNameKey);
  if (name)
    return OpenVino(*api, std::move(core), target, threads);
  // A plugin that finds no device blames the key, which would only mislead.
  const std::string &reason = name.error().message;
  return badInput("this machine has no OpenVINO device \"{}\"{}; install the NPU's driver, or give "
                  "this cloud `npu_target = \"CPU\"` in the job and compile again",
                  target.device,
                  reason.find(kNameKey) == std::string::npos ? " (" + reason + ")" : "");
}

Result<CompiledGraph> OpenVino::compile(std::string_view onnxModel) const {
  NEB_ASSIGN(Handle model, api->make(api->freeModel, api->readModel, core.get(), onnxModel.data(),
                                     onnxModel.size(), nullptr));
  // Only the first property is for an NPU. Left alone, the CPU device would take bf16 where the
  // processor has it, and pin its threads to the same cores in every cloud on the machine.
  auto compile = [&](void **compiled) {
    return api->compileModel(core.get(), model.get(), target.device.c_str(),
                             target.isProcessor() ? 8 : 2, compiled, "PERFORMANCE_HINT", "LATENCY",
                             "INFERENCE_PRECISION_HINT", "f32", "ENABLE_CPU_PINNING", "NO",
                             "INFERENCE_NUM_THREADS", std::to_string(threads).c_str());
  };
  NEB_ASSIGN(Handle compiled, api->make(api->freeCompiled, compile));
  NEB_ASSIGN(Handle request, api->make(api->freeRequest, api->createRequest, compiled.get()));
  CompiledGraph graph(*api, std::move(compiled), std::move(request));
  NEB_TRY(graph.describePorts());
  return graph;
}

Status CompiledGraph::describePorts() {
  size_t outputs = 0;
  NEB_TRY(api->check(api->countInputs(model.get(), &inputs)));
  NEB_TRY(api->check(api->countOutputs(model.get(), &outputs)));
  for (size_t index = 0; index < inputs + outputs; ++index) {
    NEB_ASSIGN(Handle handle,
               index < inputs
                   ? api->make(api->freePort, api->findInput, model.get(), index)
                   : api->make(api->freePort, api->findOutput, model.get(), index - inputs));
    Port &port = ports.emplace_back();
    NEB_TRY(api->check(api->getElementType(handle.get(), &port.element)));
    PortShape shape;
    NEB_TRY(api->check(api->getShape(handle.get(), &shape)));
    port.shape.assign(shape.sizes, shape.sizes + shape.rank);
    api->freeShape(&shape);
  }
  return {};
}

Status CompiledGraph::bind(size_t index, std::span<std::byte> memory) {
  Port &port = ports[index];
  PortShape shape = {std::ssize(port.shape), port.shape.data()};
  NEB_ASSIGN(Handle tensor,
             api->make(api->freeTensor, api->wrapMemory, port.element, shape, memory.data()));
  size_t bytes = 0;
  NEB_TRY(api->check(api->getTensorBytes(tensor.get(), &bytes)));
  if (bytes != memory.size())
    return systemFailure("OpenVINO takes {} bytes for tensor {} of a graph, which has {}", bytes,
                         index, memory.size());
  NEB_TRY(api->check(index < inputs ? api->setInput(request.get(), index, tensor.get())
                                    : api->setOutput(request.get(), index - inputs, tensor.get())));
  port.address = memory.data();
  return {};
}

Status CompiledGraph::run(std::span<const std::span<std::byte>> tensors) {
  if (tensors.size() != ports.size())
    return systemFailure("OpenVINO takes {} tensors for a graph that has {}", ports.size(),
                         tensors.size());
  for (size_t index = 0; index < ports.size(); ++index)
    if (tensors[index].data() != ports[index].address)
      NEB_TRY(bind(index, tensors[index]));
  return api->check(api->infer(request.get()));
}

} // namespace neb::npu
