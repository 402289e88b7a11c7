// The Python module. An op is called as `op(runtime, dtype, *fields)`, with the fields of its
// struct in ops.h flattened, and addresses as integers.
#include <Python.h>

#include <cstring>
#include <mutex>
#include <type_traits>
#include <vector>

#include "checks.h"
#include "ops.h"
#include "pool.h"

namespace splitflash {
namespace {

constexpr char CAPSULE[] = "splitflash.runtime";

std::vector<const Level*> runnable_levels() {
  std::vector<const Level*> levels;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  // Every processor with AVX2 and FMA has F16C, for which older compilers cannot ask.
  const bool narrow = HAS("avx2") && HAS("fma");
  const bool wide =
      narrow && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (wide && HAS("avx512bf16")) levels.push_back(&avx512_bf16);
  if (wide) levels.push_back(&avx512);
  if (narrow) levels.push_back(&avx2);
#undef HAS
#endif
  levels.push_back(&plain);
  return levels;
}

struct Runtime {
  const Level& level;
  Pool pool;
  std::mutex busy;  // Python threads that share a runtime take turns
};

// Converts to whichever field it initializes. Braces evaluate from left to right.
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

  Norm norm() { return {*this, *this}; }
  Matrix matrix() { return {*this, *this, *this, *this, *this}; }
  Cache cache() { return {*this, *this, *this, *this, *this, *this}; }
  Batch batch() {
    Arguments& a = *this;
    return {a, a, a, a, a, a, a, a, a, a, a};
  }

 private:
  PyObject* const* next_;
  PyObject* const* end_;
};

void read(Arguments& a, Embed& op) { op = {a.matrix(), a, a, a}; }
void read(Arguments& a, Normalize& op) { op = {a.norm(), a, a, a, a}; }
void read(Arguments& a, Linear& op) { op = {a.matrix(), a.norm(), a, a, a, a, a}; }
void read(Arguments& a, Attention& op) { op = {a.cache(), a.batch(), a, a, a, a, a, a}; }
void read(Arguments& a, Truncate& op) { op = {a, a, a, a, a}; }
void read(Arguments& a, Draw& op) { op = {a, a, a, a, a, a, a}; }
void read(Arguments& a, RopeStore& op) {
  op = {a.cache(), a.batch(), a, a.norm(), a.norm(), a, a, a, a, a, a};
}

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

// Runs `body`, and turns what it throws into a Python exception.
template <class Body>
PyObject* guarded(Body body) {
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

template <class Op, Kernel<Op> Kernels::*kernel>
PyObject* call(PyObject*, PyObject* const* values, Py_ssize_t count) {
  return guarded([&]() -> PyObject* {
    if (count == 0) throw std::invalid_argument("too few arguments");
    auto* runtime = static_cast<Runtime*>(PyCapsule_GetPointer(values[0], CAPSULE));
    Arguments arguments(values + 1, count - 1);
    const Index dtype = arguments;
    Op op;
    read(arguments, op);
    if (PyErr_Occurred()) return nullptr;
    check_range("dtype", dtype, 0, DTYPES);
    check(op);
    {
      WithoutGil released;
      std::lock_guard<std::mutex> lock(runtime->busy);
      (runtime->level.kernels[dtype].*kernel)(op, runtime->pool);
    }
    return Py_NewRef(Py_None);
  });
}

// levels() -> {name: lanes}, best first
PyObject* levels(PyObject*, PyObject*) {
  PyObject* found = PyDict_New();
  for (const Level* level : runnable_levels()) {
    PyObject* lanes = PyLong_FromLong(level->lanes);
    if (found && (!lanes || PyDict_SetItemString(found, level->name, lanes) < 0)) Py_CLEAR(found);
    Py_XDECREF(lanes);
  }
  return found;
}

void stop(PyObject* capsule) {
  delete static_cast<Runtime*>(PyCapsule_GetPointer(capsule, CAPSULE));
}

// start(level, threads) -> runtime
PyObject* start(PyObject*, PyObject* arguments) {
  const char* name;
  int threads;
  if (!PyArg_ParseTuple(arguments, "si", &name, &threads)) return nullptr;
  return guarded([&] {
    if (threads < 1) throw std::invalid_argument("threads must be at least 1");
    for (const Level* level : runnable_levels())
      if (std::strcmp(level->name, name) == 0)
        return PyCapsule_New(new Runtime{*level, Pool(threads), {}}, CAPSULE, stop);
    throw std::invalid_argument("this processor cannot run that level");
  });
}

template <class Op, Kernel<Op> Kernels::*kernel>
PyMethodDef method(const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(call<Op, kernel>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    {"levels", levels, METH_NOARGS, nullptr},
    {"start", start, METH_VARARGS, nullptr},
    method<Embed, &Kernels::embed>("embed"),
    method<Normalize, &Kernels::normalize>("normalize"),
    method<Linear, &Kernels::linear>("linear"),
    method<RopeStore, &Kernels::rope_store>("rope_store"),
    method<Attention, &Kernels::attention>("attention"),
    method<Truncate, &Kernels::truncate>("truncate"),
    method<Draw, &Kernels::draw>("draw"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace splitflash

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&splitflash::definition); }
