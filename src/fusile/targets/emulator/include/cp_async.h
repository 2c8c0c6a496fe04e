// cp.async: a thread's copies of 16 bytes complete only when it hands them to an mbarrier.
#pragma once
#include "mbarriers.h"

struct CopyQueue {
  std::vector<Span> targets;
};
static OnDemand<CopyQueue> copy_queues(for_each_thread);

void fusile_copy_async(unsigned to, const void* from, int bytes) {
  if (bytes < 0 || bytes > 16) abandon(format("copy_async() of %d bytes", bytes));
  char* target = fusile_shared_pointer(to);
  const Access read = {{(const char*)from, bytes}, false}, write = {{target, 16}, true};
  read.require_alignment(16);
  write.require_alignment(16);
  if (bytes && !check_argument(read)) read.reject("out-of-bounds access");
  check_shared(write, in_flight(CP_ASYNC));
  memset(target, 0, 16);
  if (bytes) memcpy(target, from, bytes);
  copy_queues.get(self->id).targets.push_back(write);
}

void fusile_copy_async_arrive(unsigned mbarrier) {
  Delivery delivery = {&mbarrier_at(fusile_shared_pointer(mbarrier)), in_flight(CP_ASYNC), {}, 1, 0};
  CopyQueue& queue = copy_queues.get(self->id);
  for (const Span& target : queue.targets) delivery.written.push_back(target);
  queue.targets.clear();
  dispatch(std::move(delivery));
}
