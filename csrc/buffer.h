// Scratch memory, and the pages of large results.
#pragma once

#include <memory>
#include <new>
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "matrix.h"

namespace pukan {

// For memory that is about to be written whole. From 32 MiB, glibc takes every block fresh from the system, and
// faulting it in 4 KiB at a time can take longer than computing it.
inline void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kPage = 2 << 20;
  if (!memory || bytes < 32 << 20) return;
  const Index start = reinterpret_cast<Index>(memory), first = round_up(start, kPage);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);  // it may decline
#endif
}

// A megabyte that each thread keeps for its buffers, since in a small call the allocator costs as much as the work.
// What is taken while an `Arena` lives is given back when it ends.
class Arena {
 public:
  Arena() : start_(own().used) {}
  ~Arena() { own().used = start_; }

  // Whole cache lines, or null if there are too few left.
  static void* take(Index bytes) {
    Memory& memory = own();
    if (memory.used + ceil_div(bytes, sizeof(Line)) > kLines) return nullptr;
    if (!memory.lines) memory.lines.reset(new Line[kLines]);
    return &memory.lines[std::exchange(memory.used, memory.used + ceil_div(bytes, sizeof(Line)))];
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr Index kLines = 0;  // it sees an overrun only on the heap
#else
  static constexpr Index kLines = 1 << 14;
#endif
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Memory {
    std::unique_ptr<Line[]> lines;
    Index used = 0;
  };
  static Memory& own() {
    static thread_local Memory memory;
    return memory;
  }
  const Index start_;
};

// Uninitialised rows, each an odd number of cache lines long so that a column spreads over all cache sets.
template <class T>
class Buffer : public Matrix<T> {
 public:
  Buffer(Index rows, Index columns) { allocate(rows, odd_lines(columns)); }
  // With zeros from `columns` to `width`. Rows of less than a line are packed tightly.
  Buffer(Index rows, Index columns, Index width) {
    allocate(rows, width * sizeof(T) < 64 ? width : odd_lines(width));
    if (columns < width) std::fill_n(this->data, rows * this->pitch, T(0));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (is_on_heap_) ::operator delete(this->data, kLine);
  }

 private:
  static Index odd_lines(Index columns) {
    const Index lines = ceil_div(columns * sizeof(T), 64);
    return (lines < 4 ? lines : lines | 1) * 64 / sizeof(T);
  }

  void allocate(Index rows, Index pitch) {
    const Index bytes = rows * pitch * sizeof(T);
    void* memory = rows ? Arena::take(bytes) : nullptr;
    if (rows && !memory) memory = ::operator new(bytes, kLine), is_on_heap_ = true;
    ask_for_huge_pages(memory, bytes);
    this->data = static_cast<T*>(memory), this->pitch = pitch;
  }

  static constexpr std::align_val_t kLine{64};
  bool is_on_heap_ = false;
};

}  // namespace pukan
