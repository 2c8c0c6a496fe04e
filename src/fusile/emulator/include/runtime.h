// What the runtime library gives to kernels.
#pragma once

struct uint3 {
  unsigned x, y, z;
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
void fusile_open_inboxes(void* inboxes, int count);
void fusile_count(void* inbox, int bytes);
void fusile_receive(void* inbox, int bytes, int phase);
void fusile_wait_for_inputs();
[[noreturn]] void fusile_fail(const char* message);
[[noreturn]] void fusile_false_assumption(const char* condition);
}
#pragma GCC visibility pop
