// Everything that generated kernels call.
#pragma once

#include "depthwise.cuh"
#include "fake_quant.cuh"
#include "functions.cuh"
#include "gemm_int8.cuh"
#include "gemm_plain.cuh"
#include "numbers.cuh"
#include "team.cuh"
