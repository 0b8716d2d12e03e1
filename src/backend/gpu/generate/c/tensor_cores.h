// The tensor cores' product, from Ampere on. `MMA_TYPE` names the type that operands are rounded to.
//
// Each thread of a warp gives four depths of an upper and a lower row and of one column, and has two sums of each row.
// The PTX manual, under "Matrix Fragments for mma.m16n8k16" and "mma.m16n8k8", says which thread has which.
#if __CUDA_ARCH__ >= 800
#define TENSOR_CORES

FUNCTION void multiply_once(float *upper, float *lower, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned." MMA_SHAPE ".row.col.f32." MMA_TYPE "." MMA_TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// One TF32 number, or two 16-bit ones.
FUNCTION u32 rounded(const float *x) {
    u32 bits;
#if MMA_IS_TF32
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x[0]));
#else
    asm("cvt.rn." MMA_TYPE "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x[1]), "f"(x[0]));
#endif
    return bits;
}

FUNCTION void multiply_16x8x16(float *upper_sums, float *lower_sums, const float *upper, const float *lower, const float *column) {
    UNROLL for (int e = 0; e < (MMA_IS_TF32 ? 2 : 1); e++) {
        multiply_once(upper_sums, lower_sums, rounded(upper + e), rounded(lower + e), rounded(upper + e + 2),
                      rounded(lower + e + 2), rounded(column + e), rounded(column + e + 2));
    }
}
#endif
