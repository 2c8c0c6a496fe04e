// Says who waits for what, when no thread can run and no copy is in flight.
#pragma once
#include "mbarriers.h"

static Text awaited_by(const Thread& thread) {
  const Mbarrier* barrier = thread.mbarrier;
  if (!barrier) return format("since not all threads reach %s", thread.blocked_at);
  return format("for phase %u of %s, which lacks %d of %d arrivals and %d bytes", barrier->phase,
                name_of(*barrier).chars, barrier->pending, barrier->expected, barrier->bytes);
}

// The threads of a block that wait for the same thing are counted together.
static void report_deadlock() {
  std::vector<std::pair<const Thread*, unsigned>> groups;
  for (const Thread& thread : threads) {
    if (!thread.blocked_at) continue;
    auto group = std::find_if(groups.begin(), groups.end(), [&](auto& known) {
      const Thread& first = *known.first;
      return first.block == thread.block && first.blocked_at == thread.blocked_at && first.mbarrier == thread.mbarrier;
    });
    if (group == groups.end()) {
      groups.push_back({&thread, 1});
    } else {
      ++group->second;
    }
  }
  status = FAULTED;
  size_t length = snprintf(launch->message, sizeof launch->message, "deadlock:");
  for (auto [first, count] : groups) {
    if (length >= sizeof launch->message) break;
    const Text others = count > 1 ? format(" and %u more wait", count - 1) : format(" waits");
    length += snprintf(launch->message + length, sizeof launch->message - length, "\n  %s%s %s", name_of(*first).chars,
                       others.chars, awaited_by(*first).chars);
  }
}
