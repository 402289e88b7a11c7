// These helpers run a lambda as the pool's tasks.
#pragma once

#include "pool.h"
#include "simd.h"

namespace splitflash {
namespace {

// Calls body(task, thread) for each task.
template <class Body>
void parallel(Pool& pool, Index tasks, const Body& body) {
  const auto call = [](const void* context, Index task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  pool.run(tasks, call, &body);
}

// Calls body(row) for each row, where one row is too little work to hand to another thread.
template <Index TASK_ROWS = 16, class Body>
void parallel_rows(Pool& pool, Index rows, const Body& body) {
  parallel(pool, ceil_div(rows, TASK_ROWS), [&](Index task, int) {
    for (Index row = task * TASK_ROWS; row < min(rows, (task + 1) * TASK_ROWS); ++row) body(row);
  });
}

}  // namespace
}  // namespace splitflash
