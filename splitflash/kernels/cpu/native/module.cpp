// The Python module. An op is called as `op(runtime, tape, dtype, *fields)`, with the fields of its
// struct in ops.h flattened, and addresses as integers. Unless `tape` is None, it is also recorded.
#include <Python.h>

#include <cstring>
#include <functional>
#include <mutex>
#include <type_traits>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

#include "checks.h"
#include "ops.h"
#include "pool.h"

namespace splitflash {
namespace {

std::vector<const Level*> runnable_levels() {
  std::vector<const Level*> levels;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  // Every processor with AVX2 and FMA has F16C, for which older compilers cannot ask.
  const bool has_avx2 = HAS("avx2") && HAS("fma");
  const bool has_avx512 =
      has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (has_avx512 && HAS("avx512bf16")) levels.push_back(&avx512_bf16);
  if (has_avx512) levels.push_back(&avx512);
  if (has_avx2) levels.push_back(&avx2);
#undef HAS
#endif
  levels.push_back(&plain);
  return levels;
}

// Tells whether the processor sums products of bytes in one instruction, at a level's width.
bool has_dot_instruction(const Level& level) {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__x86_64__)
  if (&level == &plain) return false;
  if (&level != &avx2) return __builtin_cpu_supports("avx512vnni");
  unsigned eax = 0, ebx, ecx, edx;  // Older compilers have no name for AVX-VNNI.
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
#else
  return false;
#endif
}

struct Runtime {
  static constexpr char NAME[] = "splitflash.runtime";
  const Level& level;
  Pool pool;
  std::mutex busy;  // Python threads that share a runtime take turns
};

// A tape is the list of the ops that one forward pass called, with their arguments.
struct Tape {
  static constexpr char NAME[] = "splitflash.tape";
  std::vector<std::function<void(Runtime&)>> ops;
};

template <class T>
T* unwrap(PyObject* capsule) {
  return static_cast<T*>(PyCapsule_GetPointer(capsule, T::NAME));
}

template <class T>
PyObject* wrap(T* value) {
  return PyCapsule_New(value, T::NAME, [](PyObject* capsule) { delete unwrap<T>(capsule); });
}

// Reads Python arguments one by one. It converts to whichever field it initializes, and braces
// evaluate from left to right, so a braced list fills a struct in order.
class Arguments {
 public:
  Arguments(PyObject* const* values, Py_ssize_t count) : next_(values), end_(values + count) {}

  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() {
    if (next_ == end_) throw std::invalid_argument("too few arguments");
    PyObject* value = *next_++;
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(PyLong_AsVoidPtr(value));
    else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(PyFloat_AsDouble(value));
    else return static_cast<T>(PyLong_AsLongLong(value));
  }

  Norm norm() { return {*this, *this, *this, *this}; }
  QKV qkv() { return {*this, *this, *this, *this, *this}; }
  Matrix matrix() {
    Arguments& a = *this;
    return {a, a, a, a, a, a, a, a, a, a, a, a, a, a, a, a};
  }
  KVCache kv_cache() { return {*this, *this, *this, *this, *this, *this}; }
  PerTokenCache per_token_cache() { return {*this, *this, *this, *this, *this}; }
  AttentionMetadata metadata() {
    Arguments& a = *this;
    return {a, a, a, a, a, a, a, a, a, a, a};
  }
  DeltaNetLayer delta_net_layer() {
    Arguments& a = *this;
    return {{a, a, a, a, a, a, a, a, a, a, a, a}, metadata(), a, {a, a, a, norm(), a}, a};
  }

  bool done() const { return next_ == end_; }

 private:
  PyObject* const* next_;
  PyObject* const* end_;
};

// In these, each `a` reads the next Python argument into the op's next field.
void read(Arguments& a, Embed& op) { op = {a.matrix(), a, a, a}; }
void read(Arguments& a, Normalize& op) { op = {a.norm(), a, a, a, a}; }
void read(Arguments& a, AddResidual& op) { op = {a.norm(), a, a, a, a, a, a, a}; }
void read(Arguments& a, Scale& op) { op = {a, a, a, a, a}; }
void read(Arguments& a, Linear& op) { op = {a.matrix(), a.norm(), a, a, a, a, a}; }
void read(Arguments& a, SigmoidGate& op) { op = {a, a, a, a, a, a, a}; }
void read(Arguments& a, QKMeanSquares& op) { op = {a.qkv(), a}; }
void read(Arguments& a, NormQK& op) { op = {a.qkv(), a, a.norm(), a.norm(), a}; }
void read(Arguments& a, RopeStore& op) {
  op = {a.kv_cache(), a.metadata(), a, a.norm(), a.norm(), a.norm(), a, a, a, a, a, a, a};
}
void read(Arguments& a, Attention& op) {
  op = {a.kv_cache(), a.metadata(), a, a, a, a, a, a, a, a};
}
void read(Arguments& a, GatedDeltaRule& op) { op = {a.delta_net_layer(), a, a, a}; }
void read(Arguments& a, ApplyPendingInputs& op) { op = {a.delta_net_layer(), a}; }
void read(Arguments& a, Route& op) { op = {a, a, a, a, a, a, a, a, a, a, a, a}; }
void read(Arguments& a, Experts& op) { op = {a, a, a, a, a.norm(), a, a, a, a, a, a, a, a, a}; }
void read(Arguments& a, CopyColumns& op) { op = {a, a, a, a, a}; }
void read(Arguments& a, StoreHiddenStates& op) {
  op = {a.per_token_cache(), a.metadata(), a, a, a};
}
void read(Arguments& a, LoadHiddenStates& op) { op = {a.per_token_cache(), a.metadata(), a, a}; }
void read(Arguments& a, ShortlistLogits& op) { op = {a, a, a, a, a, a, a, a, a, a, a, a, a, a}; }
void read(Arguments& a, PeakProbability& op) { op = {a, a, a, a}; }
void read(Arguments& a, ConvolveBlocks& op) { op = {a, a, a, a, a, a, a, a, a, a, a}; }
void read(Arguments& a, TopLogits& op) { op = {a, a, a, a, a, a}; }
void read(Arguments& a, TopKTopP& op) { op = {a, a, a, a, a}; }
void read(Arguments& a, Sample& op) { op = {a, a, a, a, a, a, a, a, a}; }
void read(Arguments& a, ApplyConstraints& op) {
  op = {{a, a, a, a, a, a, a, a, a, a}, a, a, a, a, a, a, a, a};
}
void read(Arguments& a, GatherLogprobs& op) { op = {a, a, a, a, a, a, a, a, a, a, a, a}; }
void read(Arguments& a, Probe& op) { op = {a, a, a}; }

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

// Runs `body`, and turns what it throws into a Python exception.
template <class Body>
PyObject* translating_exceptions(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Runs `body` without the GIL, while no other Python thread uses the runtime.
template <class Body>
PyObject* run_exclusively(Runtime& runtime, Body body) {
  {
    WithoutGil released;
    std::lock_guard<std::mutex> lock(runtime.busy);
    body();
  }
  return Py_NewRef(Py_None);
}

template <class Op, Kernel<Op> Kernels::*kernel>
PyObject* call(PyObject*, PyObject* const* values, Py_ssize_t count) {
  return translating_exceptions([&]() -> PyObject* {
    if (count < 2) throw std::invalid_argument("too few arguments");
    Runtime* runtime = unwrap<Runtime>(values[0]);
    Tape* tape = values[1] == Py_None ? nullptr : unwrap<Tape>(values[1]);
    Arguments arguments(values + 2, count - 2);
    const Index dtype = arguments;
    Op op;
    read(arguments, op);
    if (PyErr_Occurred()) return nullptr;
    check_range("dtype", dtype, 0, DTYPES);
    const auto run = [op, dtype](Runtime& on) {
      check(op);
      (on.level.kernels[dtype].*kernel)(op, on.pool);
    };
    if (tape) tape->ops.push_back(run);
    return run_exclusively(*runtime, [&] { run(*runtime); });
  });
}

PyObject* new_tape(PyObject*, PyObject*) {
  return translating_exceptions([] { return wrap(new Tape); });
}

// replay(runtime, tape, *copies) first copies the new inputs over the recorded ones, and then runs
// the tape. Each copy is three arguments: destination, source and number of bytes.
PyObject* replay(PyObject*, PyObject* const* values, Py_ssize_t count) {
  return translating_exceptions([&]() -> PyObject* {
    if (count < 2) throw std::invalid_argument("too few arguments");
    Runtime* runtime = unwrap<Runtime>(values[0]);
    const Tape* tape = unwrap<Tape>(values[1]);
    for (Arguments copies(values + 2, count - 2); !copies.done();) {
      void *to = copies, *from = copies;
      const Index bytes = copies;
      if (PyErr_Occurred()) return nullptr;
      std::memmove(to, from, bytes);
    }
    if (PyErr_Occurred()) return nullptr;
    return run_exclusively(*runtime, [&] {
      for (const auto& op : tape->ops) op(*runtime);
    });
  });
}

// levels() -> {name: (lanes, has_dot_instruction)}, best first
PyObject* levels(PyObject*, PyObject*) {
  PyObject* found = PyDict_New();
  for (const Level* level : runnable_levels()) {
    PyObject* facts = Py_BuildValue("ii", level->lanes, has_dot_instruction(*level));
    if (found && (!facts || PyDict_SetItemString(found, level->name, facts) < 0)) Py_CLEAR(found);
    Py_XDECREF(facts);
  }
  return found;
}

// start(level, threads) -> runtime
PyObject* start(PyObject*, PyObject* arguments) {
  const char* name;
  int threads;
  if (!PyArg_ParseTuple(arguments, "si", &name, &threads)) return nullptr;
  return translating_exceptions([&] {
    if (threads < 1) throw std::invalid_argument("threads must be at least 1");
    for (const Level* level : runnable_levels())
      if (std::strcmp(level->name, name) == 0) return wrap(new Runtime{*level, Pool(threads), {}});
    throw std::invalid_argument("this processor cannot run that level");
  });
}

PyMethodDef fast_method(const char* name, decltype(replay)* function) {
  const auto erased = reinterpret_cast<void (*)()>(function);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

template <class Op, Kernel<Op> Kernels::*kernel>
PyMethodDef method(const char* name) {
  return fast_method(name, call<Op, kernel>);
}

PyMethodDef methods[] = {
    {"levels", levels, METH_NOARGS, nullptr},
    {"start", start, METH_VARARGS, nullptr},
    {"new_tape", new_tape, METH_NOARGS, nullptr},
    fast_method("replay", replay),
    method<Embed, &Kernels::embed>("embed"),
    method<Normalize, &Kernels::normalize>("normalize"),
    method<AddResidual, &Kernels::add_residual>("add_residual"),
    method<Scale, &Kernels::scale>("scale"),
    method<Linear, &Kernels::linear>("linear"),
    method<SigmoidGate, &Kernels::sigmoid_gate>("sigmoid_gate"),
    method<QKMeanSquares, &Kernels::qk_mean_squares>("qk_mean_squares"),
    method<NormQK, &Kernels::norm_qk>("norm_qk"),
    method<RopeStore, &Kernels::rope_store>("rope_store"),
    method<Attention, &Kernels::attention>("attention"),
    method<GatedDeltaRule, &Kernels::gated_delta_rule>("gated_delta_rule"),
    method<ApplyPendingInputs, &Kernels::apply_pending_inputs>("apply_pending_inputs"),
    method<Route, &Kernels::route>("route"),
    method<Experts, &Kernels::experts>("experts"),
    method<CopyColumns, &Kernels::copy_columns>("copy_columns"),
    method<StoreHiddenStates, &Kernels::store_hidden_states>("store_hidden_states"),
    method<LoadHiddenStates, &Kernels::load_hidden_states>("load_hidden_states"),
    method<ShortlistLogits, &Kernels::shortlist_logits>("shortlist_logits"),
    method<PeakProbability, &Kernels::peak_probability>("peak_probability"),
    method<ConvolveBlocks, &Kernels::convolve_blocks>("convolve_blocks"),
    method<TopLogits, &Kernels::top_logits>("top_logits"),
    method<TopKTopP, &Kernels::apply_top_k_top_p>("apply_top_k_top_p"),
    method<Sample, &Kernels::sample>("sample"),
    method<ApplyConstraints, &Kernels::apply_constraints>("apply_constraints"),
    method<GatherLogprobs, &Kernels::gather_logprobs>("gather_logprobs"),
    method<Probe, &Kernels::probe>("probe"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace splitflash

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&splitflash::definition); }
