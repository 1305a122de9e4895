// Kernels, whether built by nvcc or by NVRTC: they are accepted and never run.
#include <array>
#include <optional>
#include <unordered_map>

#include "dryrun/api/call.h"
#include "dryrun/api/kernel_work.h"

namespace vramgov::dryrun {

struct Dim3 {
  unsigned x = 1, y = 1, z = 1;
};

// What stands between <<< and >>>, on its way to the launch.
struct Configuration {
  Dim3 grid, block;
  std::size_t shared_bytes = 0;
  std::uintptr_t stream = 0;
};

namespace {

// The start of cudaFuncAttributes, and its size in CUDA 12 and 13.
struct FunctionAttributes {
  std::array<std::size_t, 3> memory_bytes{};
  int max_threads_per_block = 1024;
  int registers = 32;
  int ptx_version = 0;
  int binary_version = 0;
  std::array<int, 26> rest{};
};
static_assert(sizeof(FunctionAttributes) == 144);

// CUB fails on a version that it was not compiled for, and torch's builds have these in common.
int code_version(const Card& card) {
  constexpr std::array kCompiled{75, 80, 86, 90, 100, 120};
  int found = kCompiled.front();
  for (const int version : kCompiled) {
    if (version <= card.major * 10 + card.minor) found = version;
  }
  return found;
}

thread_local Configuration pushed;

struct Kernel {
  const char* name = "";
  std::optional<KernelKind> kind;  // from its first launch on
};

// By their functions on the host. Guarded by the process's mutex.
std::unordered_map<const void*, Kernel>& kernels() {
  static auto* const all = new std::unordered_map<const void*, Kernel>;
  return *all;
}

int launch(const void* function, Dim3 grid, void* const* arguments, std::uintptr_t stream) {
  return context_call([&](Process& process) {
    Kernel& kernel = kernels()[function];
    if (!kernel.kind) kernel.kind.emplace(kernel.name);
    const std::uint64_t blocks = std::uint64_t{grid.x} * grid.y * grid.z;
    process.clock().launch(process.stream(stream), kernel.kind->work(process, blocks, arguments));
    process.memory().kernel_ran();
  });
}

// Compiled code is the empty string.
int put_text_size(std::size_t* bytes) {
  return locked([&](Process&) { put(bytes, 1); });
}

int put_text(char* text) {
  return locked([&](Process&) { put(text, '\0'); });
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's generated code calls these names.
VRAMGOV_EXPORT void** __cudaRegisterFatBinary() {
  static void* binary = nullptr;
  return &binary;
}

VRAMGOV_EXPORT int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return kSuccess;
}

VRAMGOV_EXPORT void __cudaRegisterFunction(void*, const void* function, void*, const char* name) {
  locked([&](Process&) { kernels()[function] = {name, std::nullopt}; });
}

VRAMGOV_EXPORT int __cudaPushCallConfiguration(Dim3 grid, Dim3 block, std::size_t shared_bytes,
                                               std::uintptr_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return kSuccess;
}

VRAMGOV_EXPORT int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, std::size_t* shared_bytes,
                                              std::uintptr_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return kSuccess;
}

VRAMGOV_EXPORT int __cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3, void** arguments,
                                      std::size_t, std::uintptr_t stream) {
  return launch(kernel, grid, arguments, stream);
}

VRAMGOV_EXPORT char __cudaInitModule() { return 1; }
VRAMGOV_SUCCEEDS(__cudaRegisterFatBinaryEnd)
VRAMGOV_SUCCEEDS(__cudaRegisterVar)
VRAMGOV_SUCCEEDS(__cudaUnregisterFatBinary)
// NOLINTEND(bugprone-reserved-identifier)

VRAMGOV_EXPORT int cudaLaunchKernel(const void* function, Dim3 grid, Dim3, void** arguments,
                                    std::size_t, std::uintptr_t stream) {
  return launch(function, grid, arguments, stream);
}

VRAMGOV_EXPORT int cudaLaunchCooperativeKernel(const void* function, Dim3 grid, Dim3,
                                               void** arguments, std::size_t,
                                               std::uintptr_t stream) {
  return launch(function, grid, arguments, stream);
}

// A cudaLaunchConfig_t starts as a Configuration does.
VRAMGOV_EXPORT int cudaLaunchKernelExC(const Configuration* configuration, const void* function,
                                       void** arguments) {
  if (configuration == nullptr) return last_error = kInvalidValue;
  return launch(function, configuration->grid, arguments, configuration->stream);
}

VRAMGOV_SUCCEEDS(cudaFuncSetAttribute)

VRAMGOV_EXPORT int cudaFuncGetAttributes(FunctionAttributes* out) {
  return context_call([&](Process& process) {
    const int version = code_version(process.card());
    put(out, FunctionAttributes{.ptx_version = version, .binary_version = version});
  });
}

VRAMGOV_EXPORT int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
  return context_call([&](Process&) { put(blocks, 2); });
}

VRAMGOV_EXPORT int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}

// torch compiles some of its own operators at their first use.
VRAMGOV_CREATES(nvrtcCreateProgram)
VRAMGOV_SUCCEEDS(nvrtcCompileProgram)
VRAMGOV_SUCCEEDS(nvrtcDestroyProgram)
VRAMGOV_EXPORT int nvrtcGetCUBINSize(void*, std::size_t* bytes) { return put_text_size(bytes); }
VRAMGOV_EXPORT int nvrtcGetPTXSize(void*, std::size_t* bytes) { return put_text_size(bytes); }
VRAMGOV_EXPORT int nvrtcGetCUBIN(void*, char* code) { return put_text(code); }
VRAMGOV_EXPORT int nvrtcGetPTX(void*, char* code) { return put_text(code); }
VRAMGOV_CREATES(cuModuleLoadData)
VRAMGOV_CREATES(cuModuleGetFunction)
VRAMGOV_SUCCEEDS(cuModuleUnload)

VRAMGOV_EXPORT int cuLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                  unsigned, std::uintptr_t stream) {
  return locked([&](Process& process) { process.clock().launch(process.stream(stream), {}); });
}

// The attention kernels of Hopper and later describe their operands with this.
VRAMGOV_SUCCEEDS(cuTensorMapEncodeTiled)

}  // namespace vramgov::dryrun
