// Everything in the extension that depends on the operating system, and detection of the
// processor's instruction sets.
#pragma once
#include <cstddef>
#include <cstdlib>

#if defined(_WIN32)
#include <malloc.h>
#define MF_VISIBLE __declspec(dllexport)
// Declared here because windows.h would turn words such as `far` into macros in every kernel.
extern "C" __declspec(dllimport) void* GetProcAddress(void* library, const char* name);
extern "C" char __ImageBase;  // the linker puts it at the start of this library
#else
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#define MF_VISIBLE __attribute__((visibility("default")))
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace os {

// `allocate_aligned` returns null when memory has run out. `own_symbol` finds what is MF_VISIBLE.
#if defined(_WIN32)

inline void* allocate_aligned(size_t bytes, size_t unit) { return _aligned_malloc(bytes, unit); }
inline void free_aligned(void* block) { _aligned_free(block); }
inline void call_in_forked_child(void (*)()) {}
inline void* own_symbol(const char* name) { return GetProcAddress(&__ImageBase, name); }

#else

inline void* allocate_aligned(size_t bytes, size_t unit) {
  void* block = nullptr;
  return posix_memalign(&block, unit, bytes) ? nullptr : block;
}
inline void free_aligned(void* block) { std::free(block); }
inline void call_in_forked_child(void (*function)()) { pthread_atfork(nullptr, nullptr, function); }

inline void* own_symbol(const char* name) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&own_symbol), &self);
  static void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  return dlsym(library, name);
}

#endif

inline void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  madvise(block, bytes, MADV_HUGEPAGE);
#endif
}

// Tells the processor that this thread is only waiting.
inline void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

enum InstructionSet { kBaseline, kAvx2, kAvx512 };

// The processor must have the instructions, and the system must save their registers. This asks
// both directly, because __builtin_cpu_supports always answers no in a library that zig links.
inline InstructionSet best_instruction_set() {
#if defined(__x86_64__)
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned basic, extended, saved, a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &basic, &d) || !has(basic, bit_OSXSAVE)) return kBaseline;
  if (!__get_cpuid_count(7, 0, &a, &extended, &c, &d)) return kBaseline;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe0;
  constexpr unsigned kAvx512Parts = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  if (has(saved, kAvxRegisters) && has(basic, bit_FMA | bit_F16C) && has(extended, bit_AVX2)) {
    return has(saved, kAvx512Registers) && has(extended, kAvx512Parts) ? kAvx512 : kAvx2;
  }
#endif
  return kBaseline;
}

}  // namespace os
