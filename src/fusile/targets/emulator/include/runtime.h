// What the runtime library gives to kernels.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

// The emulator's own encoding of a tensor map. It mirrors _TensorMap in target.py.
struct alignas(64) TensorMap {
  unsigned long long base, shape[5], strides[5];  // strides[0] is the size of an element
  unsigned box[5], rank, swizzle, type;           // the type has the driver's code
};

enum FusileOperandType { FUSILE_BF16, FUSILE_F16, FUSILE_E4M3, FUSILE_E5M2 };

struct FusileOperand {
  unsigned long long descriptor;
  FusileOperandType type;
  bool is_mn_major;
};

#pragma GCC visibility push(default)
extern "C" {
[[gnu::const]] unsigned fusile_pack_bf16(float low, float high);
[[gnu::const]] unsigned fusile_pack_f16(float low, float high);
[[gnu::const]] float fusile_widen_f16(unsigned short bits);
[[gnu::const]] unsigned fusile_round_fp8(float x, int fraction, float largest);
[[gnu::const]] float fusile_max_or_nan(float a, float b);
[[gnu::const]] float fusile_min_or_nan(float a, float b);
char* fusile_shared_memory();
char* fusile_in_block(char* shared, int rank);
int fusile_cluster_rank();
void fusile_sync_block(int line);
void fusile_sync_warp();
unsigned fusile_shuffle_xor(unsigned word, int lanes);
[[gnu::const]] unsigned fusile_pick_bytes(unsigned a, unsigned b, unsigned choice);
[[gnu::const]] int fusile_dot_s8x4(unsigned a, unsigned b, int sum);
void fusile_mma_bf16(float* sums, const unsigned* a, const unsigned* b);
void fusile_mma_f16(float* sums, const unsigned* a, const unsigned* b);
void fusile_mma_s8(int* sums, const unsigned* a, const unsigned* b);
void fusile_cluster_arrive();
void fusile_cluster_wait();
void fusile_wait_for_inputs();

unsigned fusile_shared_address(const char* shared);
char* fusile_shared_pointer(unsigned address);
int fusile_first_lane(int word);
bool fusile_elect();
void fusile_named_barrier(int id, int threads, bool waits);
void fusile_set_registers(int count, bool raises);
void fusile_mbarrier_init(char* mbarrier, int count);
void fusile_mbarrier_arrive(char* mbarrier, int expected_bytes);
void fusile_mbarrier_count(char* mbarrier, int bytes);
void fusile_mbarrier_wait(char* mbarrier, int parity);
void fusile_fence_async_proxy();
void fusile_load_matrices(unsigned* words, unsigned address, bool transposed);
void fusile_store_matrices(unsigned address, const unsigned* words, bool transposed);
void fusile_prefetch(const void* address, unsigned bytes);
void fusile_copy_async(unsigned to, const void* from, int bytes);
void fusile_copy_async_arrive(unsigned mbarrier);
void fusile_tma_load(unsigned to, const TensorMap* map, unsigned mbarrier, unsigned mask, const int* corner, int rank);
void fusile_tma_store(const TensorMap* map, unsigned from, bool adds, const int* corner, int rank);
void fusile_tma_commit();
void fusile_tma_wait(int pending, bool for_writes);
void fusile_wgmma_fence();
void fusile_wgmma(float* sums, int n, const unsigned* a_registers, FusileOperand a, FusileOperand b, bool accumulate);
void fusile_wgmma_commit();
void fusile_wgmma_wait(int pending);

[[noreturn]] void fusile_fail(const char* message);
[[noreturn]] void fusile_false_assumption(const char* condition);
}
#pragma GCC visibility pop
