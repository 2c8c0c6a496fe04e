// What every generated kernel includes. No standard header is used, which keeps compiling fast.
#pragma once

#include <ptx.cuh>

#include "types.cuh"

#include "functions.cuh"
#include "memory.cuh"
#include "pairs.cuh"
#include "random.cuh"
#include "reduce.cuh"
#include "special.cuh"

#include "atomics.cuh"
#include "e2m1.cuh"
#include "products.cuh"
