// One instruction-set level. setup.py compiles this file once for each, and names it in LEVEL.
//
// All that these headers define is in an unnamed namespace, and they use no inline function of
// the standard library. Otherwise the linker could hand one level's instructions to another.
#include "attention.h"
#include "constraints.h"
#include "delta_net.h"
#include "drafting.h"
#include "elementwise.h"
#include "experts.h"
#include "logprobs.h"
#include "probe.h"
#include "rope.h"
#include "sample.h"
#include "top_k_top_p.h"

#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)

namespace splitflash {
namespace {

// The order is that of the fields of Kernels, in ops.h.
template <class T>
constexpr Kernels KERNELS = {
    embed<T>,
    normalize<T>,
    add_residual<T>,
    scale<T>,
    linear<T>,
    sigmoid_gate<T>,
    qk_mean_squares<T>,
    norm_qk<T>,
    rope_store<T>,
    attention<T>,
    gated_delta_rule<T>,
    apply_pending_inputs<T>,
    route,
    experts<T>,
    copy_columns<T>,
    store_hidden_states<T>,
    load_hidden_states<T>,
    shortlist_logits<T>,
    peak_probability,
    convolve_blocks<T>,
    top_logits,
    apply_top_k_top_p,
    sample,
    apply_constraints,
    gather_logprobs,
    probe<T>,
};

}  // namespace

const Level LEVEL = {NAME_OF(LEVEL), LANES, {KERNELS<float>, KERNELS<BFloat16>, KERNELS<Float16>}};

}  // namespace splitflash
