// Compiles and runs ONNX graphs through OpenVINO's C interface.
#pragma once

#include "backends/npu/Target.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace neb::npu {

struct Api;

/// One of OpenVINO's objects, with the function that frees it.
using Handle = std::unique_ptr<void, void (*)(void *)>;

class CompiledGraph {
public:
  /// Works on the caller's memory: the inputs in the graph's order, and then the outputs.
  Status run(std::span<const std::span<std::byte>> tensors);

private:
  friend class OpenVino;

  struct Port {
    int element = 0;
    std::vector<int64_t> shape;
    /// What the request was last given, and holds on to.
    std::byte *address = nullptr;
  };

  CompiledGraph(const Api &api, Handle model, Handle request)
      : api(&api), model(std::move(model)), request(std::move(request)) {}
  Status describePorts();
  Status bind(size_t port, std::span<std::byte> memory);

  const Api *api;
  Handle model;
  Handle request;
  std::vector<Port> ports;
  size_t inputs = 0;
};

class OpenVino {
public:
  /// Fails unless OpenVINO is installed and has the target's device. `threads` bounds the CPU's.
  static Result<OpenVino> open(const Target &target, int threads);

  Result<CompiledGraph> compile(std::string_view onnxModel) const;

private:
  OpenVino(const Api &api, Handle core, Target target, int threads)
      : api(&api), core(std::move(core)), target(std::move(target)), threads(threads) {}

  const Api *api;
  Handle core;
  Target target;
  int threads;
};

} // namespace neb::npu
