// Real values for a dry run: the calls that Python makes. It is one translation unit, since torch's headers
// take most of the time to compile. Read memory.h, then call.h, then hooks.h and cpu_tensors.h.
#include <ATen/ops/resolve_neg_native.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/library.h>

#include "hooks.h"

namespace gpumem {
namespace {

// Other libraries define operators at any time, and the dispatcher is locked while it tells us.
struct NewOperators final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override { exist = true; }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}
  static void wrap_if_any() {
    if (exist && exist.exchange(false)) wrap();
  }
  static void wrap_from_now_on() {
    static bool is_listening = false;
    if (!std::exchange(is_listening, true))
      new auto(c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<NewOperators>()));
    wrap_if_any();
  }
  static inline std::atomic<bool> exist;
  static inline void (*wrap)();
};

// For compiled.py, which computes what Inductor's kernels would have.

std::optional<std::string> why_unknown(const Tensor& t) {
  Tensors parts;
  add_parts(t, parts);
  Cause cause = gpumem_open_capture() ? GRAPH : nullptr;
  for (const Tensor& part : parts) cause = cause ? cause : check_computed(block_of(part));
  return cause ? std::optional<std::string>(cause) : std::nullopt;
}

void assign(const Tensor& t, const std::optional<Tensor>& value, std::string otherwise, int64_t began) {
  if (!t.numel()) return;
  BlockRef block = block_of(t);
  Cause cause = value ? why_unwritable(t, block, began) : memory.cause_from(otherwise);
  if (!cause && value->sizes() != t.sizes()) cause = "its shape came from a value that compiled code read";
  if (!cause && !memory.spend(0, {block})) cause = OVER_BUDGET;
  if (cause) return memory.forget(block, cause);
  OnHost guard;
  Tensor target = t, source = *value;
  for (int64_t dim = 0; dim < t.dim(); dim++)
    if (t.stride(dim) == 0) target = target.narrow(dim, 0, 1), source = source.narrow(dim, 0, 1);
  store(target, source);
}

// For placeholders.py.
void forget(const Tensor& t, std::string cause) { cpu_tensors.forget(t, memory.cause_from(cause)); }

TORCH_LIBRARY_FRAGMENT(gpumem, m) {
  auto anywhere = [](auto* function) {
    return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function);
  };
  m.def("why_unknown(Tensor t) -> str?", anywhere(&why_unknown));
  m.def("forget(Tensor t, str cause) -> ()", anywhere(&forget));
  m.def("host_view(Tensor t) -> Tensor", anywhere(&host_view));
  m.def("assign(Tensor t, Tensor? value, str otherwise, int began) -> ()", anywhere(&assign));
}

// `numpy()` and `tolist()` read a CPU tensor's memory themselves. This is the last operator that they call.
Tensor resolve_neg(const Tensor& t) {
  if (Cause cause = cpu_tensors.why_unknown(t)) gpumem_read_unknown(cause, 0);
  return at::native::resolve_neg(t);
}

void follow_cpu_tensors() {
  static std::once_flag once;
  std::call_once(once, [] {
    NoWarnings replacing_a_composite_kernel;
    for (auto key : {c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU})
      (new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__))
          ->impl("resolve_neg", &resolve_neg);
  });
  NewOperators::wrap_from_now_on();
}

thread_local std::vector<std::unique_ptr<AsOnANewThread>> hidden;

} // namespace

extern "C" {

void gpumem_wrap(const char* name, const char* traits) {
  NoWarnings replacing_a_factorys_kernel;
  std::string text = name;
  auto* library = new torch::Library(torch::Library::IMPL, text.substr(0, text.find("::")),
                                     c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  auto wrapper = std::make_unique<Wrapper>(Traits(name, traits), NewOperators::wrap_if_any);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(wrapper)));
}

// Wrapping them all takes time, so it waits until there is something to follow.
void gpumem_wrap_with(void (*wrap_new_operators)()) {
  NewOperators::wrap = wrap_new_operators;
  CpuTensors::wrap_all_operators = follow_cpu_tensors;
}

// Once CUDA has started. False if the allocator can't be followed.
bool gpumem_start() {
  try {
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
      if (entry.action_ == entry.ALLOC) memory.allocate(entry.addr_, entry.size_);
      if (entry.action_ == entry.FREE_REQUESTED) memory.release(entry.addr_);
    });
  } catch (const c10::Error&) {
    return false;
  }
  NewOperators::wrap_from_now_on();
  Wrapper::follows_cuda = true;
  gpumem_use_values(&hooks::all);
  return true;
}

void gpumem_open_account(double size, bool is_compiler) { memory.open_account(size, is_compiler); }
void gpumem_close_account() {
  memory.close_account();
  cpu_tensors.prune();
}
bool gpumem_spend(double flops, double bytes_moved, double bytes_held) {
  return memory.spend(flops + WORK_PER_BYTE * bytes_moved, {}, bytes_held);
}

void gpumem_report_random() { gpumem_report_once("random", "compiled code"); }

void gpumem_hide() { hidden.push_back(std::make_unique<AsOnANewThread>()); }
void gpumem_unhide() { hidden.pop_back(); }

// Between these two, operators only allocate. Returns the time, for `assign`.
int64_t gpumem_begin_compiled() {
  static const Traits traits("compiled code", "");
  Running* running = new Running(traits);
  running->launched = true;
  return running->began;
}
void gpumem_end_compiled() { delete Running::current; }
}

} // namespace gpumem
