// Every generated kernel includes this file. It uses no standard header, which keeps compiling fast.
#pragma once

#include <ptx.cuh>

#include "types.cuh"

#include "divisors.cuh"
#include "functions.cuh"
#include "memory.cuh"
#include "pairs.cuh"
#include "random.cuh"
#include "reduce.cuh"
#include "special.cuh"

#include "atomics.cuh"
#include "e2m1.cuh"
#include "mma.cuh"
#include "sort.cuh"
#include "uint4.cuh"
