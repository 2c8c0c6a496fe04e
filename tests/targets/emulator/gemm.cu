// C = A * B^T in bf16, as a persistent, warp-specialized kernel. Two blocks of a cluster take neighbouring row tiles,
// and each multicasts half of B. In a block, one warp loads, and two warpgroups take turns at tiles of 64 x 128.
// `fault` plants one of the faults below.
#include "fusile.cuh"
#include <tile_ptx.cuh>

enum Fault {
  NONE, NO_FULL_WAIT, NO_EMPTY_WAIT, NO_WGMMA_WAIT, NO_WGMMA_FENCE, EARLY_RELEASE, NO_STORE_WAIT, NO_SYNC_AFTER_STORE_WAIT,
  NO_PROXY_FENCE, NO_SYNC_BEFORE_STORE, TOO_MANY_BYTES, TOO_FEW_BYTES, NO_TAIL, NO_LAST_STORE_WAIT, NO_WAIT_FOR_INPUTS,
  NO_CLUSTER_SYNC, NO_TURN,
};

constexpr int STAGES = 3, A_BYTES = 64 * 128, B_BYTES = 128 * 128, STAGE_BYTES = A_BYTES + B_BYTES;
constexpr int STAGING = STAGES * STAGE_BYTES, FULL = STAGING + 8 * 2048, EMPTY = FULL + 8 * STAGES;

extern "C" __global__ void __launch_bounds__(384, 1)
gemm(const bf16*, const bf16*, bf16*, int m, int n, int k, int fault, const __grid_constant__ TensorMap a,
     const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap c) {
  const unsigned memory = tile_memory();
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, rank = cluster_rank();
  const int across = (n + 127) / 128, tiles = (m + 127) / 128 * across, steps = (k + 63) / 64;
  const int first_tile = blockIdx.x / 2, clusters = gridDim.x / 2;
  if (threadIdx.x == 0) {
    prefetch_tensor_map(a);
    for (int stage = 0; stage < STAGES; ++stage) {
      mbarrier_init(memory + FULL + 8 * stage, 1);
      mbarrier_init(memory + EMPTY + 8 * stage, 8);  // four warps in each of two blocks
    }
    fence_mbarrier_init();
  }
  if (fault != NO_CLUSTER_SYNC) cluster_sync();

  if (warp < 4) {
    lower_registers<40>();
    if (warp != 0 || !elect_one()) return;
    if (fault != NO_WAIT_FOR_INPUTS) wait_for_inputs();
    int use = 0;  // of the ring's stages
    for (int tile = first_tile; tile < tiles; tile += clusters) {
      for (int step = 0; step < steps; ++step, ++use) {
        const unsigned stage = memory + use % STAGES * STAGE_BYTES, full = memory + FULL + use % STAGES * 8;
        if (fault != NO_EMPTY_WAIT) mbarrier_wait(memory + EMPTY + use % STAGES * 8, ~(use / STAGES) & 1);
        mbarrier_expect(full, fault == TOO_MANY_BYTES ? STAGE_BYTES + 16 : fault == TOO_FEW_BYTES ? B_BYTES : STAGE_BYTES);
        tma_load(stage, a, full, step * 64, tile / across * 128 + rank * 64);
        tma_load_multicast(stage + A_BYTES + rank * B_BYTES / 2, b, full, 3, step * 64, tile % across * 128 + rank * 64);
      }
    }
    // The peer's consumers arrive on this block's mbarriers until the ring is empty.
    for (int end = use + STAGES; use < end && fault != NO_TAIL; ++use)
      mbarrier_wait(memory + EMPTY + use % STAGES * 8, ~(use / STAGES) & 1);
    return;
  }

#ifdef GREEDY
  raise_registers<240>();
#else
  raise_registers<232>();
#endif
  const int consumer = warp / 4 - 1;
  const unsigned staging = memory + STAGING + (warp - 4) * 2048;
  auto release = [&](int use) {
    if (!elect_one()) return;
    mbarrier_arrive(memory + EMPTY + use % STAGES * 8);
    mbarrier_arrive_at(memory + EMPTY + use % STAGES * 8, rank ^ 1);
  };
  float sums[64] = {};  // left undefined, they make the ptxas of CUDA 12.6 serialize the wgmma instructions
  for (int turn = consumer, tile; (tile = first_tile + turn * clusters) < tiles; turn += 2) {
    if (turn > 0 && fault != NO_TURN) named_barrier_sync(1 + consumer, 256);
    for (int step = 0; step < steps; ++step) {
      const int use = turn * steps + step;
      const unsigned stage = memory + use % STAGES * STAGE_BYTES;
      if (fault != NO_FULL_WAIT) mbarrier_wait(memory + FULL + use % STAGES * 8, use / STAGES % 2);
      if (fault != NO_WGMMA_FENCE) wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < 4; ++slice)
        wgmma<bf16, bf16, 128, false, false>(sums, matrix_descriptor(stage + 32 * slice, 16, 1024, 128),
                                             matrix_descriptor(stage + A_BYTES + 32 * slice, 16, 1024, 128), step || slice);
      wgmma_commit();
      wgmma_wait<1>();
      if (fault == EARLY_RELEASE) release(use);
      else if (step > 0) release(use - 1);
    }
    if (tile + clusters < tiles && fault != NO_TURN) named_barrier_arrive(2 - consumer, 256);
    if (fault != NO_WGMMA_WAIT) wgmma_wait<0>();
    pin_registers<64>(sums);
    if (fault != EARLY_RELEASE) release(turn * steps + steps - 1);

#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (elect_one() && fault != NO_STORE_WAIT) tma_wait_read<0>();
      if (fault != NO_SYNC_AFTER_STORE_WAIT) warp_sync();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        unsigned words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = pack_bf16(sums[32 * part + 8 * j + 2 * i], sums[32 * part + 8 * j + 2 * i + 1]);
        store_matrices<false>(staging + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, words);
      }
      if (fault != NO_PROXY_FENCE) fence_async_proxy();
      if (fault != NO_SYNC_BEFORE_STORE) warp_sync();
      if (elect_one()) {
        tma_store(c, staging, tile % across * 128 + part * 64, tile / across * 128 + rank * 64 + warp % 4 * 16);
        tma_commit();
      }
    }
  }
  if (elect_one() && fault != NO_LAST_STORE_WAIT) tma_wait_read<0>();
}
