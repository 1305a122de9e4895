#include "dryrun/api/kernel_work.h"

#include <array>
#include <cctype>

namespace vramgov::dryrun {
namespace {

constexpr double kForeachChunkElements = 65536;

// A kernel that passes over its elements so many times. Their number is that of an argument, times
// `block_elements` for each block of the grid unless that is 0.
struct Sweep {
  std::string_view name;
  int count_argument;  // or -1
  int block_elements;
  double passes;
};

constexpr auto kSweeps = std::to_array<Sweep>({
    {"cunn_SoftMaxForward", 2, 1, 3},
    {"cunn_SoftMaxBackward", 3, 1, 4},
    {"vectorized_layer_norm_kernel", 0, 1, 2},
    {"layer_norm_grad_input_kernel", 6, 1, 3},
    {"fused_dropout_kernel", 3, 0, 2.25},
    {"vectorized_templated_elementwise_kernel", 0, 0, 4},
    {"kOptimizerStatic8bit2StateBlockwise", -1, 256, 5},
    {"kOptimizer32bit2State", -1, 4096, 7},
});

// The first digit of a template's number that follows `part`, or 0.
int digit_after(std::string_view name, std::string_view part) {
  const auto at = name.find(part);
  if (at == std::string_view::npos) return 0;
  const auto number = name.find("Li", at + part.size());
  const auto digit = part.ends_with("Lm") ? at + part.size() : number + 2;
  return digit < name.size() && std::isdigit(name[digit]) != 0 ? name[digit] - '0' : 0;
}

template <class Value>
const Value& argument(void* const* arguments, int index) {
  return *static_cast<const Value*>(arguments[index]);
}

}  // namespace

void add_operand(Process& process, KernelWork& work, Address start, double bytes, bool is_written) {
  const auto extent = process.memory().find(start);
  if (extent ? extent->index == DeviceMemory::kOnHost : process.pinned().contains(start)) {
    const Direction direction = is_written ? Direction::kToHost : Direction::kToDevice;
    work.mapped_bytes[static_cast<int>(direction)] += bytes;
  } else {
    work.device_bytes += bytes;
  }
}

KernelKind::KernelKind(std::string_view mangled_name) {
  const auto has = [&](std::string_view part) {
    return mangled_name.find(part) != std::string_view::npos;
  };
  if (has("BFloat16") || has("4Half") || has("__half") || has("__nv_bfloat16")) element_bytes_ = 2;
  if (mangled_name.starts_with("_ZN2at6native29vectorized_elementwise_kernelI") ||
      mangled_name.starts_with("_ZN2at6native27unrolled_elementwise_kernelI")) {
    family_ = Family::kContiguous;
    operands_ = digit_after(mangled_name, "arrayIPcLm");
  } else if (mangled_name.starts_with("_ZN2at6native18elementwise_kernelI")) {
    family_ = Family::kStrided;
    operands_ = has("BinaryFunctor") || has("CUDAFunctor_add") ? 3 : 2;
  } else if (has("25multi_tensor_apply_kernelI")) {
    family_ = Family::kForeach;
    operands_ = digit_after(mangled_name, "Metadata");
  } else if (mangled_name.starts_with("_Z20kDequantizeBlockwiseI")) {
    family_ = Family::kDequantize;
  } else if (has("gemm_4bit_s") && mangled_name.ends_with("iiiii")) {
    family_ = Family::kFourBitProduct;
  }
  for (std::size_t index = 0; index < kSweeps.size(); ++index) {
    if (!has(kSweeps[index].name)) continue;
    family_ = Family::kSweep;
    sweep_ = index;
  }
}

KernelWork KernelKind::work(Process& process, std::uint64_t blocks, void* const* arguments) const {
  KernelWork work;
  const auto bytes_counted_by = [&](int index) {
    return static_cast<double>(argument<int>(arguments, index)) * element_bytes_;
  };
  if (family_ == Family::kContiguous) {  // (elements, function, {output, inputs...}, ...)
    const Address* operands = &argument<Address>(arguments, 2);
    for (int index = 0; index < operands_; ++index) {
      add_operand(process, work, operands[index], bytes_counted_by(0), index == 0);
    }
  } else if (family_ == Family::kStrided) {  // (elements, function)
    work.device_bytes = bytes_counted_by(0) * operands_;
  } else if (family_ == Family::kForeach) {
    // It reads each list and writes one. Only the first list is at the same place in every build.
    const double bytes = static_cast<double>(blocks) * kForeachChunkElements * element_bytes_;
    add_operand(process, work, argument<Address>(arguments, 0), bytes, false);
    work.device_bytes += bytes * operands_;
  } else if (family_ == Family::kDequantize) {  // (code, input, scales, output, block, elements)
    add_operand(process, work, argument<Address>(arguments, 1), argument<int>(arguments, 5) / 2.0,
                false);
    work.device_bytes += bytes_counted_by(5);
  } else if (family_ == Family::kFourBitProduct) {  // (input, weights, ..., rows, outputs, inputs)
    const double weights = 1.0 * argument<int>(arguments, 9) * argument<int>(arguments, 10);
    work.flops = 2 * weights * argument<int>(arguments, 8);
    work.precision = element_bytes_ == 2 ? Precision::kFloat16 : Precision::kFloat32;
    add_operand(process, work, argument<Address>(arguments, 1), weights / 2, false);
  } else if (family_ == Family::kSweep) {
    const auto& [name, count_argument, block_elements, passes] = kSweeps[sweep_];
    work.device_bytes =
        passes * (count_argument < 0 ? element_bytes_ : bytes_counted_by(count_argument));
    if (block_elements > 0) work.device_bytes *= static_cast<double>(blocks) * block_elements;
  }
  return work;
}

}  // namespace vramgov::dryrun
