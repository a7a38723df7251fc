// Keep the CPU's work out of sight: no autograd, autocast, mode, hook, profiler or warning filter sees it.
#pragma once
#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <thread>

namespace gpumem {

struct HiddenFromProfiler {
  using Info = c10::ThreadLocalDebugInfo;
  HiddenFromProfiler() { Info::_forceCurrentDebugInfo(nullptr); }
  ~HiddenFromProfiler() { Info::_forceCurrentDebugInfo(usual); }
  std::shared_ptr<Info> usual = Info::current();
};

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

// Enough for a CPU kernel.
struct OnHost {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set};
  at::DisableRecordFunctionGuard no_operators;
  HiddenFromProfiler no_memory_events;
  NoWarnings no_warnings;
};

// Python code also needs the test's modes and hooks gone.
struct AsOnANewThread {
  static const at::ThreadLocalState& state() {
    static const at::ThreadLocalState* made = [] {
      at::ThreadLocalState* found;
      std::thread([&] { found = new at::ThreadLocalState; }).join();
      return found;
    }();
    return *made;
  }
  at::ThreadLocalStateGuard guard{state()};
  at::DisableRecordFunctionGuard no_operators;
  HiddenFromProfiler no_memory_events;
};

} // namespace gpumem
