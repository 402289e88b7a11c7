// The pool provides threads and scratch memory, to one op at a time.
//
// Every level includes this header, so it defines no function: the linker would keep one level's
// copy of an inline function for all of them.
#pragma once

#include "ops.h"

namespace splitflash {

class Pool {
 public:
  using Task = void (*)(const void* context, Index task, int thread);

  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int threads() const;
  Index cache_bytes() const;  // of one core's second-level cache

  // Runs tasks 0 to `count` - 1 and returns when all are done. The caller is thread 0. A thread
  // mostly gets consecutive tasks, so a task may prefetch for the next.
  void run(Index count, Task task, const void* context);

  // Returns uninitialized memory that is aligned to a cache line, and valid until the next call.
  void* scratch(Index bytes);

 private:
  struct State;
  State* state_;
};

}  // namespace splitflash
