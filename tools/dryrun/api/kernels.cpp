// Kernels, whether built by nvcc or by NVRTC: they are accepted and never run.
#include <array>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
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

int launch() {
  return context_call([](Process& process) { process.memory().kernel_ran(); });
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

VRAMGOV_EXPORT int __cudaLaunchKernel() { return launch(); }
VRAMGOV_EXPORT char __cudaInitModule() { return 1; }
VRAMGOV_SUCCEEDS(__cudaRegisterFatBinaryEnd)
VRAMGOV_SUCCEEDS(__cudaRegisterFunction)
VRAMGOV_SUCCEEDS(__cudaRegisterVar)
VRAMGOV_SUCCEEDS(__cudaUnregisterFatBinary)
VRAMGOV_SUCCEEDS(__cudaPushCallConfiguration)
VRAMGOV_SUCCEEDS(__cudaPopCallConfiguration)
// NOLINTEND(bugprone-reserved-identifier)

VRAMGOV_EXPORT int cudaLaunchKernel() { return launch(); }
VRAMGOV_EXPORT int cudaLaunchKernelExC() { return launch(); }
VRAMGOV_EXPORT int cudaLaunchCooperativeKernel() { return launch(); }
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
VRAMGOV_SUCCEEDS(cuLaunchKernel)
// The attention kernels of Hopper and later describe their operands with this.
VRAMGOV_SUCCEEDS(cuTensorMapEncodeTiled)

}  // namespace vramgov::dryrun
