#include "os/huge_pages.h"

#include <sys/mman.h>

namespace vramgov {

void prefer_huge_pages(std::byte* start, Bytes size_bytes) noexcept {
  madvise(start, size_bytes, MADV_HUGEPAGE);
}

}  // namespace vramgov
