// docs/gpus.md has a row for each row here, with its source. Change the two together.
#include <array>

#include "estimate/gpus.h"

namespace vramgov {
namespace {

constexpr bool kSourced = true, kDerived = false;

struct Row {
  std::string_view name, generation;
  int major, minor;
  Bytes memory_gib, usable_mib, context_mib;
  bool usable_sourced;
};

// A name without its size is what the bare model means; models that all have one are ambiguous.
constexpr std::array kRows{
    Row{"GTX 1060 6GB", "Pascal", 6, 1, 6, 6063, 320, kSourced},
    Row{"GTX 1070", "Pascal", 6, 1, 8, 8106, 320, kSourced},
    Row{"GTX 1070 Ti", "Pascal", 6, 1, 8, 8105, 320, kSourced},
    Row{"GTX 1080", "Pascal", 6, 1, 8, 8105, 320, kSourced},
    Row{"GTX 1080 Ti", "Pascal", 6, 1, 11, 11166, 320, kSourced},
    Row{"P100", "Pascal", 6, 0, 16, 16276, 448, kSourced},
    Row{"V100 16GB", "Volta", 7, 0, 16, 16130, 448, kSourced},
    Row{"V100 32GB", "Volta", 7, 0, 32, 32494, 448, kSourced},
    Row{"GTX 1660", "Turing", 7, 5, 6, 5751, 320, kSourced},
    Row{"GTX 1660 Super", "Turing", 7, 5, 6, 5747, 320, kDerived},
    Row{"GTX 1660 Ti", "Turing", 7, 5, 6, 5747, 320, kSourced},
    Row{"RTX 2060", "Turing", 7, 5, 6, 5747, 320, kDerived},
    Row{"RTX 2060 12GB", "Turing", 7, 5, 12, 11833, 320, kSourced},
    Row{"RTX 2060 Super", "Turing", 7, 5, 8, 7782, 320, kDerived},
    Row{"RTX 2070", "Turing", 7, 5, 8, 7782, 320, kSourced},
    Row{"RTX 2070 Super", "Turing", 7, 5, 8, 7782, 320, kDerived},
    Row{"RTX 2080", "Turing", 7, 5, 8, 7782, 320, kDerived},
    Row{"RTX 2080 Super", "Turing", 7, 5, 8, 7782, 320, kDerived},
    Row{"RTX 2080 Ti", "Turing", 7, 5, 11, 10825, 320, kSourced},
    Row{"T4", "Turing", 7, 5, 16, 14912, 192, kSourced},
    Row{"RTX 3050 6GB", "Ampere", 8, 6, 6, 5747, 320, kDerived},
    Row{"RTX 3050 8GB", "Ampere", 8, 6, 8, 7828, 320, kSourced},
    Row{"RTX 3060", "Ampere", 8, 6, 12, 11906, 320, kSourced},
    Row{"RTX 3060 8GB", "Ampere", 8, 6, 8, 7828, 320, kDerived},
    Row{"RTX 3060 Ti", "Ampere", 8, 6, 8, 7828, 320, kDerived},
    Row{"RTX 3070", "Ampere", 8, 6, 8, 7866, 320, kSourced},
    Row{"RTX 3070 Ti", "Ampere", 8, 6, 8, 7840, 320, kSourced},
    Row{"RTX 3080", "Ampere", 8, 6, 10, 9888, 448, kSourced},
    Row{"RTX 3080 12GB", "Ampere", 8, 6, 12, 11906, 448, kDerived},
    Row{"RTX 3080 Ti", "Ampere", 8, 6, 12, 11940, 448, kSourced},
    Row{"RTX 3090", "Ampere", 8, 6, 24, 24115, 512, kSourced},
    Row{"RTX 3090 Ti", "Ampere", 8, 6, 24, 24112, 512, kSourced},
    Row{"RTX A4000", "Ampere", 8, 6, 16, 15934, 448, kDerived},
    Row{"RTX A5000", "Ampere", 8, 6, 24, 24080, 512, kSourced},
    Row{"RTX A6000", "Ampere", 8, 6, 48, 48501, 512, kDerived},
    Row{"A10", "Ampere", 8, 6, 24, 22513, 448, kSourced},
    Row{"A10G", "Ampere", 8, 6, 24, 22481, 448, kDerived},
    Row{"A30", "Ampere", 8, 0, 24, 24089, 576, kSourced},
    Row{"A40", "Ampere", 8, 6, 48, 45399, 512, kDerived},
    Row{"A100 40GB", "Ampere", 8, 0, 40, 40326, 576, kSourced},
    Row{"A100 80GB", "Ampere", 8, 0, 80, 81044, 576, kSourced},
    Row{"RTX 4060", "Ada", 8, 9, 8, 7835, 320, kSourced},
    Row{"RTX 4060 Ti 8GB", "Ada", 8, 9, 8, 7806, 320, kSourced},
    Row{"RTX 4060 Ti 16GB", "Ada", 8, 9, 16, 15944, 320, kSourced},
    Row{"RTX 4070", "Ada", 8, 9, 12, 11866, 320, kSourced},
    Row{"RTX 4070 Super", "Ada", 8, 9, 12, 11891, 320, kSourced},
    Row{"RTX 4070 Ti", "Ada", 8, 9, 12, 11866, 320, kDerived},
    Row{"RTX 4070 Ti Super", "Ada", 8, 9, 16, 15934, 448, kSourced},
    Row{"RTX 4080", "Ada", 8, 9, 16, 15945, 448, kSourced},
    Row{"RTX 4080 Super", "Ada", 8, 9, 16, 15937, 448, kSourced},
    Row{"RTX 4090", "Ada", 8, 9, 24, 24080, 576, kSourced},
    Row{"RTX 6000 Ada", "Ada", 8, 9, 48, 48537, 576, kSourced},
    Row{"L4", "Ada", 8, 9, 24, 22481, 448, kSourced},
    Row{"L40", "Ada", 8, 9, 48, 45399, 576, kDerived},
    Row{"L40S", "Ada", 8, 9, 48, 45450, 576, kSourced},
    Row{"H20", "Hopper", 9, 0, 96, 97285, 832, kSourced},
    Row{"H100", "Hopper", 9, 0, 80, 81007, 832, kSourced},
    Row{"H100 PCIe", "Hopper", 9, 0, 80, 81007, 832, kSourced},
    Row{"H100 NVL", "Hopper", 9, 0, 94, 95247, 832, kSourced},
    Row{"H200", "Hopper", 9, 0, 141, 143072, 832, kSourced},
    Row{"RTX 5050", "Blackwell", 12, 0, 8, 7695, 320, kDerived},
    Row{"RTX 5060", "Blackwell", 12, 0, 8, 7695, 320, kDerived},
    Row{"RTX 5060 Ti 8GB", "Blackwell", 12, 0, 8, 7695, 320, kDerived},
    Row{"RTX 5060 Ti 16GB", "Blackwell", 12, 0, 16, 15825, 320, kSourced},
    Row{"RTX 5070", "Blackwell", 12, 0, 12, 11781, 320, kSourced},
    Row{"RTX 5070 Ti", "Blackwell", 12, 0, 16, 15808, 448, kSourced},
    Row{"RTX 5080", "Blackwell", 12, 0, 16, 15840, 448, kSourced},
    Row{"RTX 5090", "Blackwell", 12, 0, 32, 32109, 768, kSourced},
    Row{"RTX PRO 6000", "Blackwell", 12, 0, 96, 97250, 768, kSourced},
    Row{"B200", "Blackwell", 10, 0, 180, 182625, 896, kSourced},
    Row{"B300", "Blackwell", 10, 3, 288, 274101, 896, kSourced},
    Row{"GTX 1650 Laptop", "Turing", 7, 5, 4, 3696, 320, kDerived},
    Row{"GTX 1650 Ti Laptop", "Turing", 7, 5, 4, 3696, 320, kDerived},
    Row{"GTX 1660 Ti Laptop", "Turing", 7, 5, 6, 5689, 320, kDerived},
    Row{"RTX 2060 Laptop", "Turing", 7, 5, 6, 5689, 320, kDerived},
    Row{"RTX 2070 Laptop", "Turing", 7, 5, 8, 7737, 320, kDerived},
    Row{"RTX 2070 Super Laptop", "Turing", 7, 5, 8, 7737, 320, kDerived},
    Row{"RTX 2080 Laptop", "Turing", 7, 5, 8, 7737, 320, kDerived},
    Row{"RTX 2080 Super Laptop", "Turing", 7, 5, 8, 7737, 320, kDerived},
    Row{"RTX 3050 Laptop", "Ampere", 8, 6, 4, 3696, 320, kDerived},
    Row{"RTX 3050 Laptop 6GB", "Ampere", 8, 6, 6, 5689, 320, kDerived},
    Row{"RTX 3050 Ti Laptop", "Ampere", 8, 6, 4, 3696, 320, kDerived},
    Row{"RTX 3060 Laptop", "Ampere", 8, 6, 6, 5689, 320, kDerived},
    Row{"RTX 3070 Laptop", "Ampere", 8, 6, 8, 7737, 320, kDerived},
    Row{"RTX 3070 Ti Laptop", "Ampere", 8, 6, 8, 7737, 320, kDerived},
    Row{"RTX 3080 Laptop 8GB", "Ampere", 8, 6, 8, 7737, 320, kDerived},
    Row{"RTX 3080 Laptop 16GB", "Ampere", 8, 6, 16, 15929, 448, kDerived},
    Row{"RTX 3080 Ti Laptop", "Ampere", 8, 6, 16, 15929, 448, kDerived},
    Row{"RTX A1000 Laptop", "Ampere", 8, 6, 4, 3696, 320, kDerived},
    Row{"RTX A1000 Laptop 6GB", "Ampere", 8, 6, 6, 5689, 320, kDerived},
    Row{"RTX A2000 Laptop", "Ampere", 8, 6, 4, 3696, 320, kDerived},
    Row{"RTX A2000 Laptop 8GB", "Ampere", 8, 6, 8, 7737, 320, kDerived},
    Row{"RTX A3000 Laptop", "Ampere", 8, 6, 6, 5689, 320, kDerived},
    Row{"RTX A3000 Laptop 12GB", "Ampere", 8, 6, 12, 11833, 320, kDerived},
    Row{"RTX A4000 Laptop", "Ampere", 8, 6, 8, 7737, 320, kDerived},
    Row{"RTX A5000 Laptop", "Ampere", 8, 6, 16, 15929, 448, kDerived},
    Row{"RTX 4050 Laptop", "Ada", 8, 9, 6, 5689, 320, kDerived},
    Row{"RTX 4060 Laptop", "Ada", 8, 9, 8, 7737, 320, kDerived},
    Row{"RTX 4070 Laptop", "Ada", 8, 9, 8, 7737, 320, kDerived},
    Row{"RTX 4080 Laptop", "Ada", 8, 9, 12, 11833, 320, kDerived},
    Row{"RTX 4090 Laptop", "Ada", 8, 9, 16, 15929, 448, kDerived},
    Row{"RTX 500 Ada Laptop", "Ada", 8, 9, 4, 3696, 320, kDerived},
    Row{"RTX 1000 Ada Laptop", "Ada", 8, 9, 6, 5689, 320, kDerived},
    Row{"RTX 2000 Ada Laptop", "Ada", 8, 9, 8, 7737, 320, kDerived},
    Row{"RTX 3000 Ada Laptop", "Ada", 8, 9, 8, 7737, 320, kDerived},
    Row{"RTX 3500 Ada Laptop", "Ada", 8, 9, 12, 11833, 320, kDerived},
    Row{"RTX 4000 Ada Laptop", "Ada", 8, 9, 12, 11833, 320, kDerived},
    Row{"RTX 5000 Ada Laptop", "Ada", 8, 9, 16, 15929, 448, kDerived},
    Row{"RTX 5050 Laptop", "Blackwell", 12, 0, 8, 7592, 320, kDerived},
    Row{"RTX 5060 Laptop", "Blackwell", 12, 0, 8, 7592, 320, kDerived},
    Row{"RTX 5070 Laptop", "Blackwell", 12, 0, 8, 7592, 320, kDerived},
    Row{"RTX 5070 Ti Laptop", "Blackwell", 12, 0, 12, 11688, 320, kDerived},
    Row{"RTX 5080 Laptop", "Blackwell", 12, 0, 16, 15784, 448, kDerived},
    Row{"RTX 5090 Laptop", "Blackwell", 12, 0, 24, 23976, 512, kDerived},
    Row{"MI250X", "CDNA 2", 8, 0, 64, 65520, 1024, kSourced},
    Row{"MI300X", "CDNA 3", 9, 0, 192, 196592, 1024, kSourced},
};

}  // namespace

const std::vector<Gpu>& known_gpus() {
  static const std::vector<Gpu> gpus = [] {
    std::vector<Gpu> all;
    all.reserve(kRows.size());
    for (const Row& row : kRows) {
      all.push_back({.name = std::string(row.name),
                     .generation = std::string(row.generation),
                     .major = row.major,
                     .minor = row.minor,
                     .memory_bytes = row.memory_gib * kGiB,
                     .usable_bytes = row.usable_mib * kMiB,
                     .context_bytes = row.context_mib * kMiB,
                     .usable_sourced = row.usable_sourced,
                     .approximate = row.generation.starts_with("CDNA")});
    }
    return all;
  }();
  return gpus;
}

}  // namespace vramgov
