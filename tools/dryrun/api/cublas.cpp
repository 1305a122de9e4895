// cuBLAS and cuBLASLt: products of matrices and vectors. torch allocates their workspaces itself.
#include <cstring>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

// cublasLtMatmulHeuristicResult_t. All zeros is a usable algorithm that needs no workspace.
constexpr std::size_t kHeuristicBytes = 96;

// torch reads a mode only to restore it later.
int put_default_mode(int* mode) {
  return locked([&](Process&) { put(mode, 0); });
}

}  // namespace

VRAMGOV_CREATES(cublasCreate_v2)
VRAMGOV_EXPORT int cublasGetMathMode(void*, int* mode) { return put_default_mode(mode); }
VRAMGOV_EXPORT int cublasGetPointerMode_v2(void*, int* mode) { return put_default_mode(mode); }
VRAMGOV_SUCCEEDS(cublasDestroy_v2)
VRAMGOV_SUCCEEDS(cublasSetMathMode)
VRAMGOV_SUCCEEDS(cublasSetPointerMode_v2)
VRAMGOV_SUCCEEDS(cublasSetSmCountTarget)
VRAMGOV_SUCCEEDS(cublasSetStream_v2)
VRAMGOV_SUCCEEDS(cublasSetWorkspace_v2)

VRAMGOV_SUCCEEDS(cublasDotEx)
VRAMGOV_SUCCEEDS(cublasGemmEx)
VRAMGOV_SUCCEEDS(cublasGemmStridedBatchedEx)
VRAMGOV_SUCCEEDS(cublasSgemmEx)
VRAMGOV_SUCCEEDS(cublasSgemm_v2)
VRAMGOV_SUCCEEDS(cublasDgemm_v2)
VRAMGOV_SUCCEEDS(cublasCgemm_v2)
VRAMGOV_SUCCEEDS(cublasZgemm_v2)
VRAMGOV_SUCCEEDS(cublasSgemmStridedBatched)
VRAMGOV_SUCCEEDS(cublasDgemmStridedBatched)
VRAMGOV_SUCCEEDS(cublasCgemmStridedBatched)
VRAMGOV_SUCCEEDS(cublasZgemmStridedBatched)
VRAMGOV_SUCCEEDS(cublasSgemv_v2)
VRAMGOV_SUCCEEDS(cublasDgemv_v2)
VRAMGOV_SUCCEEDS(cublasCgemv_v2)
VRAMGOV_SUCCEEDS(cublasZgemv_v2)
VRAMGOV_SUCCEEDS(cublasSdot_v2)
VRAMGOV_SUCCEEDS(cublasDdot_v2)
VRAMGOV_SUCCEEDS(cublasCdotc_v2)
VRAMGOV_SUCCEEDS(cublasCdotu_v2)
VRAMGOV_SUCCEEDS(cublasZdotc_v2)
VRAMGOV_SUCCEEDS(cublasZdotu_v2)

VRAMGOV_CREATES(cublasLtMatmulDescCreate)
VRAMGOV_SUCCEEDS(cublasLtMatmulDescSetAttribute)
VRAMGOV_SUCCEEDS(cublasLtMatmulDescDestroy)
VRAMGOV_CREATES(cublasLtMatmulPreferenceCreate)
VRAMGOV_SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
VRAMGOV_SUCCEEDS(cublasLtMatmulPreferenceDestroy)
VRAMGOV_CREATES(cublasLtMatrixLayoutCreate)
VRAMGOV_SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
VRAMGOV_SUCCEEDS(cublasLtMatrixLayoutDestroy)
VRAMGOV_SUCCEEDS(cublasLtMatmul)

VRAMGOV_EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*,
                                                  int wanted, void* results, int* found) {
  return locked([&](Process&) {
    require(wanted > 0 && results != nullptr);
    std::memset(results, 0, kHeuristicBytes);
    put(found, 1);
  });
}

}  // namespace vramgov::dryrun
