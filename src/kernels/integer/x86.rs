//! The engines of x86 processors. `vpmaddubsw` is not among them, because it saturates.

use std::arch::asm;
use std::arch::x86_64::*;

use super::engine::{Dot, Engine, Operand, engine};

/// For a processor with AVX-512.
pub(super) fn avx512_engines() -> Vec<Engine> {
    let fused = is_x86_feature_detected!("avx512vnni").then_some([Vnni512Bytes::ENGINE, Vnni512Words::ENGINE]);
    fused.into_iter().flatten().chain([Avx512Bytes::ENGINE, Avx512Words::ENGINE]).collect()
}

/// For a processor with AVX2.
pub(super) fn avx2_engines() -> Vec<Engine> {
    let fused = is_x86_feature_detected!("avxvnni").then_some(Vnni256Bytes::ENGINE);
    fused.into_iter().chain([Avx2Bytes::ENGINE, Avx2Words::ENGINE]).collect()
}

/// The compiler would split the intrinsic into a product and a sum, for a latency that tiles do not mind.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_word_pairs(mut sums: __m512i, left: __m512i, right: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) left, in(zmm_reg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

engine!(
    Vnni512Bytes with "avx512f,avx512bw,avx512vnni": __m512i, Unsigned x 1, 6 rows of 4,
    |from| _mm512_loadu_si512(from.cast()),
    |step| _mm512_set1_epi32(step),
    |sums, left, right| _mm512_dpbusd_epi32(sums, left, right)
);
engine!(
    Vnni512Words with "avx512f,avx512bw,avx512vnni": __m512i, Word x 2, 6 rows of 4,
    |from| _mm512_loadu_si512(from.cast()),
    |step| _mm512_set1_epi32(step),
    |sums, left, right| add_word_pairs(sums, left, right)
);
engine!(
    Avx512Bytes with "avx512f,avx512bw": __m512i, Word x 1, 6 rows of 4,
    |from| _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())),
    |step| _mm512_set1_epi32(step),
    |sums, left, right| _mm512_add_epi32(sums, _mm512_madd_epi16(left, right))
);
engine!(
    Avx512Words with "avx512f,avx512bw": __m512i, Word x 2, 6 rows of 4,
    |from| _mm512_loadu_si512(from.cast()),
    |step| _mm512_set1_epi32(step),
    |sums, left, right| _mm512_add_epi32(sums, _mm512_madd_epi16(left, right))
);
engine!(
    Vnni256Bytes with "avx2,avxvnni": __m256i, Unsigned x 1, 6 rows of 2,
    |from| _mm256_loadu_si256(from.cast()),
    |step| _mm256_set1_epi32(step),
    |sums, left, right| _mm256_dpbusd_avx_epi32(sums, left, right)
);
engine!(
    Avx2Bytes with "avx2": __m256i, Word x 1, 5 rows of 2,
    |from| _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())),
    |step| _mm256_set1_epi32(step),
    |sums, left, right| _mm256_add_epi32(sums, _mm256_madd_epi16(left, right))
);
engine!(
    Avx2Words with "avx2": __m256i, Word x 2, 5 rows of 2,
    |from| _mm256_loadu_si256(from.cast()),
    |step| _mm256_set1_epi32(step),
    |sums, left, right| _mm256_add_epi32(sums, _mm256_madd_epi16(left, right))
);
