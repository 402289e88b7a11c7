#include "pool.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace splitflash {
namespace {

// An idle helper thread spins this long before it sleeps. That outlasts the gap between two steps
// of a model, so helpers sleep only when the engine does.
constexpr std::chrono::microseconds SPIN_TIME{1000};

// Most waits between two ops are shorter than a call to the system, so a thread first waits in
// place. It yields only after so many turns, which take a few microseconds.
constexpr int TURNS_BEFORE_YIELDING = 128;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool holds_soon(const Condition& condition) {
  for (int turn = 0; turn < TURNS_BEFORE_YIELDING; ++turn) {
    if (condition()) return true;
    relax();
  }
  return false;
}

struct alignas(64) CacheLine {
  char bytes[64];
};

// The tasks dealt to one thread. It takes them from the front, and others steal from the back.
class alignas(64) Share {
 public:
  void deal(std::uint64_t begin, std::uint64_t end) { span_ = end << 32 | begin; }

  // Returns a task, or -1 if none is left. A slow thread may swap against an equal span of a later
  // job. That is a sound claim too, since threads look at the job only after they have a task.
  Index claim(bool front) {
    for (std::uint64_t span = span_;;) {
      const Index begin = span & 0xffffffff, end = span >> 32;
      if (begin == end) return -1;
      if (span_.compare_exchange_weak(span, front ? span + 1 : span - (1ull << 32)))
        return front ? begin : end - 1;
    }
  }

 private:
  std::atomic<std::uint64_t> span_{0};
};

}  // namespace

struct Pool::State {
  std::vector<Share> shares;
  std::vector<std::thread> helpers;
  std::vector<CacheLine> scratch;

  Task task = nullptr;
  const void* context = nullptr;
  alignas(64) std::atomic<Index> unfinished{0};
  alignas(64) std::atomic<std::uint64_t> jobs{0};
  std::atomic<int> sleepers{0};
  std::atomic<bool> stopping{false};
  std::mutex mutex;
  std::condition_variable wake;

  explicit State(int threads) : shares(threads) {}

  ~State() {
    stopping = true;
    announce();
    for (std::thread& helper : helpers) helper.join();
  }

  void announce() {
    ++jobs;
    if (sleepers == 0) return;
    // A helper that has counted itself but does not wait yet still holds the mutex.
    { std::lock_guard<std::mutex> lock(mutex); }
    wake.notify_all();
  }

  void work(int thread) {
    Index done = 0;
    for (std::size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(thread + i) % shares.size()];
      for (Index claimed; (claimed = share.claim(i == 0)) >= 0; ++done)
        task(context, claimed, thread);
    }
    if (done) unfinished -= done;
  }

  void await_job(std::uint64_t seen) {
    if (holds_soon([&] { return jobs != seen; })) return;
    const auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
    while (jobs == seen && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    if (jobs != seen) return;
    std::unique_lock<std::mutex> lock(mutex);
    ++sleepers;
    wake.wait(lock, [&] { return jobs != seen; });
    --sleepers;
  }

  void help(int thread) {
    for (std::uint64_t seen = 0; !stopping; work(thread)) {
      await_job(seen);
      seen = jobs;
    }
  }
};

Pool::Pool(int threads) : state_(new State(threads)) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      state_->helpers.emplace_back(&State::help, state_, thread);
  } catch (...) {
    delete state_;
    throw;
  }
}

Pool::~Pool() { delete state_; }

int Pool::threads() const { return static_cast<int>(state_->shares.size()); }

Index Pool::cache_bytes() const {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 512 << 10;
}

void Pool::run(Index count, Task task, const void* context) {
  const Index n = threads();
  if (count <= 1 || n == 1) {
    for (Index i = 0; i < count; ++i) task(context, i, 0);
    return;
  }
  State& s = *state_;
  s.task = task;
  s.context = context;
  s.unfinished = count;
  for (Index i = 0; i < n; ++i) s.shares[i].deal(count * i / n, count * (i + 1) / n);
  s.announce();
  s.work(0);
  // Every task is claimed by now, so this never waits for a helper that has yet to start.
  if (holds_soon([&] { return s.unfinished == 0; })) return;
  while (s.unfinished != 0) std::this_thread::yield();
}

void* Pool::scratch(Index bytes) {
  const std::size_t lines = bytes / sizeof(CacheLine) + 1;
  if (state_->scratch.size() < lines) state_->scratch.resize(lines);
  return state_->scratch.data();
}

}  // namespace splitflash
