// Stacks, and switching between them.
#pragma once
#include <sys/mman.h>
#include <ucontext.h>

constexpr long STACK_BYTES = 256 << 10;
constexpr long GUARD_BYTES = 64 << 10;  // a whole number of pages on every system

// The lowest address of a new stack, or null. Pages cost memory only once they are touched.
static char* map_stack() {
  void* base = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  char* stack = (char*)base + GUARD_BYTES;
  return mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE) ? nullptr : stack;
}

#if defined(__x86_64__) && !defined(FUSILE_PORTABLE_FIBERS)

// The stack pointer, below the six callee-saved registers and the return address. Twenty times as fast as
// swapcontext, which makes a system call for the signal mask.
using Context = void**;

extern "C" __attribute__((visibility("hidden"))) void switch_fiber(Context* from, Context* to);
asm(R"(
  .pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

static void prepare_fiber(Context* context, char* stack, void (*body)()) {
  *context = (void**)(stack + STACK_BYTES) - 8;  // leaves the stack aligned as a call of `body` would
  (*context)[6] = (void*)body;
}

#else

using Context = ucontext_t;

static void switch_fiber(Context* from, Context* to) { swapcontext(from, to); }

static void prepare_fiber(Context* context, char* stack, void (*body)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = STACK_BYTES;
  makecontext(context, body, 0);
}

#endif
