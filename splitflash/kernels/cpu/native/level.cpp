// One instruction-set level. setup.py compiles this file once for each, and names it in LEVEL.
//
// All that these headers define is in an unnamed namespace, and they use no inline function of
// the standard library. Otherwise the linker could hand one level's instructions to another.
#include "attention.h"
#include "drafting.h"
#include "draw.h"
#include "experts.h"
#include "probe.h"
#include "rope.h"
#include "truncate.h"

#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)

namespace splitflash {
namespace {

template <class T>
constexpr Kernels KERNELS = {embed<T>,     normalize<T>, linear<T>, rope_store<T>,
                             attention<T>, place<T>,     keep<T>,   complete<T>,
                             peak,         truncate,     draw,      probe<T>,
                             route,        grouped<T>};

}  // namespace

const Level LEVEL = {NAME_OF(LEVEL), LANES, {KERNELS<float>, KERNELS<BFloat16>, KERNELS<Float16>}};

}  // namespace splitflash
