// Philox 4x32 with ten rounds (Salmon, Moraes, Dror and Shaw, 2011). ir/philox.py has the same in PyTorch.
#pragma once

// The elements of a vector ask for different words of one counter, and the compiler does their common work once.
FUSILE_DEVICE int64 philox(int64 key, int64 counter, int64 word) {
  unsigned low = key, high = key >> 32, a = counter, b = counter >> 32, c = 0, d = 0;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const unsigned long long first = 0xd2511f53ull * a, second = 0xcd9e8d57ull * c;
    a = unsigned(second >> 32) ^ b ^ low, b = second;
    c = unsigned(first >> 32) ^ d ^ high, d = first;
    low += 0x9e3779b9u, high += 0xbb67ae85u;
  }
  return word < 2 ? word < 1 ? a : b : word < 3 ? c : d;
}
