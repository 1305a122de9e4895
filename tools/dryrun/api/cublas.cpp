// cuBLAS and cuBLASLt: products of matrices and vectors. torch allocates their workspaces itself.
#include <algorithm>
#include <cstring>

#include "dryrun/api/call.h"
#include "dryrun/api/kernel_work.h"

namespace vramgov::dryrun {

// Behind a cublasLtMatrixLayout_t. An entry point with a private type would not be exported.
struct MatrixLayout {
  int type = 0;
  double rows = 0, columns = 0, batches = 1;
};

namespace {

// cublasLtMatmulHeuristicResult_t. All zeros is a usable algorithm that needs no workspace.
constexpr std::size_t kHeuristicBytes = 96;

// cudaDataType_t
constexpr int kReal32 = 0, kReal64 = 1, kReal16 = 2, kComplex32 = 4, kComplex64 = 5, kInt32s = 10;
constexpr int kBrain16 = 14;
constexpr int kTf32MathMode = 3, kMathModeMask = 15;
constexpr int kTf32ComputeType = 77;
constexpr int kLayoutBatchCount = 5;

struct Matrix {
  Address start = 0;
  int type = kReal32;
};

// `batches` products of an m x k matrix and a k x n one.
struct Product {
  double m, n, k, batches;
  Matrix left, right, result;
};

double bytes_of_type(int type) {
  if (type == kComplex64) return 16;
  if (type == kReal64 || type == kComplex32) return 8;
  if (type == kReal32 || type == kInt32s) return 4;
  return type == kReal16 || type == kBrain16 ? 2 : 1;
}

KernelWork work_of(Process& process, const Product& product, bool allows_tf32) {
  const auto& [m, n, k, batches, left, right, result] = product;
  KernelWork work{.flops = 2 * m * n * k * batches, .precision = Precision::kFloat16};
  if (left.type == kReal64 || left.type == kComplex64) work.precision = Precision::kFloat64;
  if (left.type == kReal32 || left.type == kComplex32) {
    work.precision = allows_tf32 ? Precision::kTensorFloat32 : Precision::kFloat32;
  }
  if (left.type == kComplex32 || left.type == kComplex64) work.flops *= 4;
  if (bytes_of_type(left.type) == 1) work.flops /= 2;
  add_operand(process, work, left.start, m * k * batches * bytes_of_type(left.type), false);
  add_operand(process, work, right.start, k * n * batches * bytes_of_type(right.type), false);
  add_operand(process, work, result.start, m * n * batches * bytes_of_type(result.type), true);
  return work;
}

int multiply(const void* handle, int m, int n, int k, int batches, Matrix left, Matrix right,
             Matrix result) {
  return locked([&](Process& process) {
    const bool tf32 = (process.libraries[handle].math_mode & kMathModeMask) == kTf32MathMode;
    const Product product{1.0 * m, 1.0 * n, 1.0 * k, 1.0 * batches, left, right, result};
    process.launch_with(handle, work_of(process, product, tf32));
  });
}

// torch reads the mode only to restore it later.
int put_default_mode(int* mode) {
  return locked([&](Process&) { put(mode, 0); });
}

}  // namespace

VRAMGOV_CREATES(cublasCreate_v2)
VRAMGOV_EXPORT int cublasGetPointerMode_v2(void*, int* mode) { return put_default_mode(mode); }
VRAMGOV_SUCCEEDS(cublasDestroy_v2)
VRAMGOV_SUCCEEDS(cublasSetPointerMode_v2)
VRAMGOV_SUCCEEDS(cublasSetSmCountTarget)
VRAMGOV_SUCCEEDS(cublasSetWorkspace_v2)

VRAMGOV_EXPORT int cublasGetMathMode(const void* handle, int* mode) {
  return locked([&](Process& process) { put(mode, process.libraries[handle].math_mode); });
}

VRAMGOV_EXPORT int cublasSetMathMode(const void* handle, int mode) {
  return locked([&](Process& process) { process.libraries[handle].math_mode = mode; });
}

VRAMGOV_EXPORT int cublasSetStream_v2(const void* handle, std::uintptr_t stream) {
  return locked([&](Process& process) { process.libraries[handle].stream = stream; });
}

VRAMGOV_EXPORT int cublasGemmEx(const void* handle, int, int, int m, int n, int k, void*, Address a,
                                int a_type, int, Address b, int b_type, int, void*, Address c,
                                int c_type) {
  return multiply(handle, m, n, k, 1, {a, a_type}, {b, b_type}, {c, c_type});
}

VRAMGOV_EXPORT int cublasSgemmEx(const void* handle, int, int, int m, int n, int k, void*,
                                 Address a, int a_type, int, Address b, int b_type, int, void*,
                                 Address c, int c_type) {
  return multiply(handle, m, n, k, 1, {a, a_type}, {b, b_type}, {c, c_type});
}

VRAMGOV_EXPORT int cublasGemmStridedBatchedEx(const void* handle, int, int, int m, int n, int k,
                                              void*, Address a, int a_type, int, long long,
                                              Address b, int b_type, int, long long, void*,
                                              Address c, int c_type, int, long long, int batches) {
  return multiply(handle, m, n, k, batches, {a, a_type}, {b, b_type}, {c, c_type});
}

// The products whose first letter gives the type of all their operands.
#define VRAMGOV_PRODUCTS(letter, type)                                                          \
  VRAMGOV_EXPORT int cublas##letter##gemm_v2(const void* handle, int, int, int m, int n, int k, \
                                             void*, Address a, int, Address b, int, void*,      \
                                             Address c) {                                       \
    return multiply(handle, m, n, k, 1, {a, type}, {b, type}, {c, type});                       \
  }                                                                                             \
  VRAMGOV_EXPORT int cublas##letter##gemmStridedBatched(                                        \
      const void* handle, int, int, int m, int n, int k, void*, Address a, int, long long,      \
      Address b, int, long long, void*, Address c, int, long long, int batches) {               \
    return multiply(handle, m, n, k, batches, {a, type}, {b, type}, {c, type});                 \
  }                                                                                             \
  VRAMGOV_EXPORT int cublas##letter##gemv_v2(const void* handle, int, int m, int n, void*,      \
                                             Address a) {                                       \
    return multiply(handle, m, 1, n, 1, {a, type}, {0, type}, {0, type});                       \
  }

VRAMGOV_PRODUCTS(S, kReal32)
VRAMGOV_PRODUCTS(D, kReal64)
VRAMGOV_PRODUCTS(C, kComplex32)
VRAMGOV_PRODUCTS(Z, kComplex64)

VRAMGOV_SUCCEEDS(cublasDotEx)
VRAMGOV_SUCCEEDS(cublasSdot_v2)
VRAMGOV_SUCCEEDS(cublasDdot_v2)
VRAMGOV_SUCCEEDS(cublasCdotc_v2)
VRAMGOV_SUCCEEDS(cublasCdotu_v2)
VRAMGOV_SUCCEEDS(cublasZdotc_v2)
VRAMGOV_SUCCEEDS(cublasZdotu_v2)

VRAMGOV_EXPORT int cublasLtMatmulDescCreate(int** description, int compute_type) {
  return locked([&](Process&) {
    require(description != nullptr);
    *description = new int(compute_type);
  });
}

VRAMGOV_EXPORT int cublasLtMatmulDescDestroy(const int* description) {
  delete description;
  return 0;
}

VRAMGOV_SUCCEEDS(cublasLtMatmulDescSetAttribute)
VRAMGOV_CREATES(cublasLtMatmulPreferenceCreate)
VRAMGOV_SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
VRAMGOV_SUCCEEDS(cublasLtMatmulPreferenceDestroy)

VRAMGOV_EXPORT int cublasLtMatrixLayoutCreate(void** layout, int type, std::uint64_t rows,
                                              std::uint64_t columns) {
  return locked([&](Process&) {
    require(layout != nullptr);
    *layout = new MatrixLayout{type, static_cast<double>(rows), static_cast<double>(columns)};
  });
}

VRAMGOV_EXPORT int cublasLtMatrixLayoutSetAttribute(MatrixLayout* layout, int name,
                                                    const int* value) {
  return locked([&](Process&) {
    require(layout != nullptr && value != nullptr);
    if (name == kLayoutBatchCount) layout->batches = *value;
  });
}

VRAMGOV_EXPORT int cublasLtMatrixLayoutDestroy(const MatrixLayout* layout) {
  delete layout;
  return 0;
}

VRAMGOV_EXPORT int cublasLtMatmul(void*, const int* compute_type, void*, Address a,
                                  const MatrixLayout* left, Address b, const MatrixLayout* right,
                                  void*, void*, void*, Address d, const MatrixLayout* result, void*,
                                  void*, std::size_t, std::uintptr_t stream) {
  return locked([&](Process& process) {
    require(compute_type != nullptr && left != nullptr && right != nullptr && result != nullptr);
    const double k = left->rows * left->columns / std::max(result->rows, 1.0);
    const Product product{result->rows,     result->columns,  k, result->batches, {a, left->type},
                          {b, right->type}, {d, result->type}};
    const bool tf32 = *compute_type == kTf32ComputeType;
    process.clock().launch(process.stream(stream), work_of(process, product, tf32));
  });
}

VRAMGOV_EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*,
                                                  int wanted, void* results, int* found) {
  return locked([&](Process&) {
    require(wanted > 0 && results != nullptr);
    std::memset(results, 0, kHeuristicBytes);
    put(found, 1);
  });
}

}  // namespace vramgov::dryrun
