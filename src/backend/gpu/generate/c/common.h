// What all kernels share, in both dialects.
#define PLUS_INFINITY float_from_bits(0x7F800000u)
#define NOT_A_NUMBER float_from_bits(0x7FC00000u)

// Four floats at a multiple of 16 bytes, to or from an array.
#define READ4(to, from) { const float4 four = LOAD4(from); (to)[0] = four.x; (to)[1] = four.y; (to)[2] = four.z; (to)[3] = four.w; }
#define WRITE4(to, from) STORE4(to, (from)[0], (from)[1], (from)[2], (from)[3])

FUNCTION float from_bf16(u16 bits) { return float_from_bits((u32)bits << 16); }
FUNCTION u16 to_bf16(float x) {
    const u32 bits = bits_of_float(x);
    return (u16)(x != x ? bits >> 16 | 0x40u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

// Keeps a run's first fault for the host. The kernel carries on with some harmless value.
FUNCTION void report(GLOBAL int *record, int step, int kind, i64 found, i64 limit) {
    if (COMPARE_AND_SWAP(record, 0, step + 1) == 0) {
        record[1] = kind;
        ((GLOBAL i64 *)record)[1] = found;
        ((GLOBAL i64 *)record)[2] = limit;
    }
}
#define FAIL(kind, found, limit) report(fault, step, kind, found, limit)

// Resolves an index that may count from the end, or fails and leaves the kernel.
#define WRAP_INDEX(index, size) \
    if (index < -(i64)(size) || index >= (size)) { FAIL(INDEX_OUTSIDE_AXIS, index, size); return; } \
    if (index < 0) index += (size);
