//! Random numbers.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::tensor::{DType, Dim, Dims, Element, Overflow, Tensor, Type, Value, element_count};
use crate::{check, pool};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Distribution {
    /// From 0 up to, but not including, 1.
    Uniform,
    /// With mean 0 and variance 1.
    Normal,
}

/// New draws in every run, each with the 24 random bits that a float32 can hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Settings", into = "Settings")]
pub struct Random {
    distribution: Distribution,
    dtype: DType,
    dims: Dims,
    seed: Option<u64>,
    /// How far along its stream the node is.
    position: Arc<AtomicU64>,
}

impl Random {
    /// With a seed, the same model gives the same series of results each time that it is loaded.
    pub fn new(distribution: Distribution, dtype: DType, dims: Dims, seed: Option<u64>) -> Self {
        let start = seed.map_or_else(|| RandomState::new().hash_one(()), scramble);
        Self { distribution, dtype, dims, seed, position: Arc::new(start.into()) }
    }

    fn draw<T: Element + From<f32>>(&self, shape: &[usize]) -> Result<Tensor> {
        const PAIRS_PER_TASK: usize = 1024;
        let start = self.position.fetch_add(element_count(shape)? as u64, Ordering::Relaxed);
        Tensor::build(T::DTYPE, shape, |mut view| {
            pool::for_each_rows(view.as_mut_slice::<T>(), 2, PAIRS_PER_TASK, |pairs, part| {
                for (index, out) in pairs.zip(part.chunks_mut(2)) {
                    let pair = self.distribution.pair(scramble(start.wrapping_add(index as u64)));
                    out.iter_mut().zip(pair).for_each(|(out, draw)| *out = draw.into());
                }
            });
            Ok(())
        })
    }
}

/// What a compiled file stores, so that a node without a seed starts anew with each loading.
#[derive(Serialize, Deserialize)]
struct Settings {
    distribution: Distribution,
    dtype: DType,
    dims: Dims,
    seed: Option<u64>,
}

impl From<Settings> for Random {
    fn from(Settings { distribution, dtype, dims, seed }: Settings) -> Self {
        Self::new(distribution, dtype, dims, seed)
    }
}

impl From<Random> for Settings {
    fn from(Random { distribution, dtype, dims, seed, .. }: Random) -> Self {
        Self { distribution, dtype, dims, seed }
    }
}

impl PartialEq for Random {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.position, &other.position)
    }
}

/// SplitMix64 (Steele, Lea and Flood, 2014), in which each draw follows from its number alone.
fn scramble(number: u64) -> u64 {
    let x = number.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

impl Distribution {
    fn pair(self, bits: u64) -> [f32; 2] {
        let [u, v] = [bits >> 40, bits & 0xFF_FFFF].map(|bits| bits as f32 / (1 << 24) as f32);
        if self == Self::Uniform {
            return [u, v];
        }
        // The Box-Muller transform.
        let (radius, (sin, cos)) = ((-2.0 * (1.0 - u).ln()).sqrt(), (std::f32::consts::TAU * v).sin_cos());
        [radius * cos, radius * sin]
    }
}

impl Operator for Random {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        check!(self.dtype.is_float(), InvalidModel, "cannot draw random numbers of type {}", self.dtype)?;
        cx.one(self.dtype, self.dims.clone())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let shape = cx.output_shape(0)?;
        let draws = if self.dtype == DType::F64 { self.draw::<f64>(&shape) } else { self.draw::<f32>(&shape) };
        Ok(vec![draws?.cast(self.dtype, Overflow::Saturate)?.into()])
    }

    fn work(&self, _: &[&Type], _: &[&Type]) -> Dim {
        self.dims.iter().product::<Dim>() * 256
    }

    fn is_deterministic(&self) -> bool {
        false
    }
}
