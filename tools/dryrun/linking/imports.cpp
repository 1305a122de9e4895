#include "dryrun/linking/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "dryrun/api/call.h"
#include "dryrun/linking/refusal.h"
#include "dryrun/linking/symbols.h"

namespace vramgov::dryrun {
namespace {

struct Library {
  std::string path;
  Address base;
  std::span<const Elf64_Phdr> segments;
};

struct Counts {
  unsigned long long loads = 0;
  unsigned long long unloads = 0;
};

// Visits the libraries until `visit` returns false. Our lock holds off a fork meanwhile, whose
// child would find the loader's list locked for good.
template <class Visit>
bool walk_libraries(Visit visit) {
  const auto step = [](dl_phdr_info* info, std::size_t, void* data) {
    return (*static_cast<Visit*>(data))(*info) ? 0 : 1;
  };
  return locked([&](Process&) { dl_iterate_phdr(step, &visit); }) == kSuccess;
}

// 0 if the dynamic section has no such entry.
Address dynamic_value(const link_map& map, Elf64_Sxword tag) {
  for (const Elf64_Dyn* entry = map.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

template <class Entry>
const Entry* dynamic_table(const link_map& map, Elf64_Sxword tag) {
  // glibc makes these addresses absolute, except where the section is read-only.
  const Address value = dynamic_value(map, tag);
  return reinterpret_cast<const Entry*>(value < map.l_addr ? value + map.l_addr : value);
}

void rebind(const Library& library, Address slot, void* function) {
  const Address page_bytes = sysconf(_SC_PAGESIZE);
  bool writable = false;
  bool sealed = false;
  for (const Elf64_Phdr& segment : library.segments) {
    const Address start = library.base + segment.p_vaddr;
    const Address end = start + segment.p_memsz;
    if (slot < start || slot >= end) continue;
    writable |= segment.p_type == PT_LOAD && (segment.p_flags & PF_W) != 0;
    // The loader seals only whole pages.
    sealed |= segment.p_type == PT_GNU_RELRO && slot < end - end % page_bytes;
  }
  void* page = reinterpret_cast<void*>(slot - slot % page_bytes);
  // The lock keeps one thread from sealing the page under another.
  locked([&](Process&) {
    if (!writable || (sealed && mprotect(page, page_bytes, PROT_READ | PROT_WRITE) != 0)) {
      std::fprintf(stderr, "vramgov: cannot guard a CUDA call in %s\n", library.path.c_str());
      return;
    }
    std::atomic_ref(*reinterpret_cast<void**>(slot)).store(function);
    if (sealed) mprotect(page, page_bytes, PROT_READ);
  });
}

void refuse_imports(const Library& library, const link_map& map) {
  const auto* symbols = dynamic_table<Elf64_Sym>(map, DT_SYMTAB);
  const auto* names = dynamic_table<char>(map, DT_STRTAB);
  for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const std::span relocations(dynamic_table<Elf64_Rela>(map, table),
                                dynamic_value(map, size) / sizeof(Elf64_Rela));
    // The relative ones come first and name no symbol.
    const Address relative = table == DT_RELA ? dynamic_value(map, DT_RELACOUNT) : 0;
    for (const Elf64_Rela& relocation : relocations.subspan(relative)) {
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      const int type = ELF64_ST_TYPE(symbol.st_info);
      if (symbol.st_shndx != SHN_UNDEF || (type != STT_FUNC && type != STT_NOTYPE)) continue;
      const char* name = names + symbol.st_name;
      if (!is_intercepted(name) || imitation_of(name) != nullptr) continue;
      const Address slot = library.base + relocation.r_offset;
      // A weak import that found nothing is how a library learns that a feature is absent.
      if (*reinterpret_cast<void**>(slot) != nullptr) rebind(library, slot, refusal_for(name));
    }
  }
}

// The libraries that are done, by their address. After an unload, another may be at that address.
struct Done {
  unsigned long long unloads = 0;
  std::set<Address> bases;
};

void refuse_imports_once(const Library& library, const Counts& counts) {
  static Done* done = nullptr;
  bool needed = true;
  locked([&](Process&) {
    if (done == nullptr) done = new Done;
    if (std::exchange(done->unloads, counts.unloads) != counts.unloads) done->bases.clear();
    needed = !done->bases.contains(library.base);
  });
  if (!needed) return;
  // This waits for a thread that is still relocating the library, and keeps it loaded.
  void* handle =
      dlopen(library.path.empty() ? nullptr : library.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) {
    dlerror();
    return;
  }
  const link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 &&
      map->l_addr == library.base) {
    refuse_imports(library, *map);
  }
  locked([&](Process&) { done->bases.insert(library.base); });
  dlclose(handle);
}

}  // namespace

void refuse_new_imports() noexcept {
  static constinit std::atomic<unsigned long long> loads_seen = 0;
  Counts counts;
  walk_libraries([&](const dl_phdr_info& info) {
    counts = {info.dlpi_adds, info.dlpi_subs};
    return false;
  });
  if (counts.loads == loads_seen) return;
  std::vector<Library> libraries;
  const bool complete = walk_libraries([&](const dl_phdr_info& info) {
    libraries.push_back({info.dlpi_name, info.dlpi_addr, {info.dlpi_phdr, info.dlpi_phnum}});
    return true;
  });
  for (const Library& library : libraries) refuse_imports_once(library, counts);
  if (complete) loads_seen = counts.loads;
}

}  // namespace vramgov::dryrun
