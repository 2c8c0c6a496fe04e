// What the TMA copies of a hand schedule need beyond the instructions themselves.
#pragma once

#include <tile_ptx.cuh>

// The address by which TMA and mbarriers know an element of an array in shared memory.
FUSILE_DEVICE unsigned shared_address(const void* element) {
  return tile_memory() + unsigned(static_cast<const char*>(element) - shared_memory());
}
