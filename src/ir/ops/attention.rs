//! Scaled dot-product attention.

use serde::{Deserialize, Serialize};

use super::{Binary, Unary};
use crate::check;
use crate::error::Result;
use crate::ir::{Builder, Inference, Operator, Placement, ValueId, View};
use crate::tensor::{DType, Dim, Type};

/// `softmax(scale * Q K^T + mask) V`. Inputs: the tensors that hold Q, K and V, which may be one and the same, and
/// optionally an additive mask of rank 4 that broadcasts to `[batch, heads, queries, keys]`.
///
/// The result is `[batch, queries, heads, value width]`, the order in which the next layer reads it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    /// Where Q, K and V lie in their inputs, each as `[batch, heads, positions, width]` with a last stride of 1.
    /// K and V may have fewer heads, each serving a run of neighbouring heads of Q.
    pub views: [View; 3],
    pub scale: f32,
    /// Query `i` sees only the keys up to `i` plus this offset.
    pub causal_offset: Option<Dim>,
    /// A query whose weights are NaN, as when all its keys are masked, gives zeros.
    pub zero_masked_rows: bool,
}

impl Operator for Attention {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        (0..3).try_for_each(|input| cx.contains(input, &self.views[input]))
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let dtype = cx.float(0)?.dtype;
        cx.typed(1, dtype).and(cx.typed(2, dtype))?;
        let [q, k, v] = self.views.each_ref().map(|view| view.dims.as_slice());
        check!([q, k, v].map(<[Dim]>::len) == [4; 3], InvalidModel, "expected rank 4, found {q:?}, {k:?} and {v:?}")?;
        cx.unify("the keys' batch size", &k[0], &q[0])?;
        cx.unify("the keys' width", &k[3], &q[3])?;
        cx.unify("the query heads modulo the key heads", &q[1].modulo(&k[1]), &Dim::ZERO)?;
        cx.same_shape("the values' batch size, heads and length", &v[..3], &k[..3])?;
        if cx.input_count() > 3 {
            let mask = cx.typed(3, dtype)?;
            check!(mask.rank() == 4, InvalidModel, "expected a mask of rank 4, found {mask}")?;
            cx.broadcasts_to(&mask.dims, &[&q[..3], &k[2..3]].concat())?;
        }
        cx.one(dtype, vec![q[0].clone(), q[2].clone(), q[1].clone(), v[3].clone()])
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let heads = &self.views[0].dims[1];
        let mut operand = |index: usize| {
            let x = b.strided(inputs[index], self.views[index].clone())?;
            let mut dims = b.dims(x).to_vec();
            dims.insert(2, heads.floor_div(&dims[1]));
            let x = b.unsqueeze(x, &[2])?;
            let repeated = b.broadcast(x, &dims)?;
            dims.splice(1..3, [heads.clone()]);
            b.reshape(repeated, &dims)
        };
        let (q, k, v) = (operand(0)?, operand(1)?, operand(2)?);

        let scores = b.matmul_transposed(q, k)?;
        let mut scores = b.with_scalar(Binary::Mul, scores, self.scale.into())?;
        if let Some(&mask) = inputs.get(3) {
            scores = b.add(scores, mask)?;
        }
        if let Some(offset) = &self.causal_offset {
            let (queries, keys) =
                (b.iota(DType::I64, b.dims(q)[2].clone())?, b.iota(DType::I64, b.dims(k)[2].clone())?);
            let (queries, offset) =
                (b.unsqueeze(queries, &[1])?, b.sizes(super::Sizes::scalar(DType::I64, offset.clone()))?);
            let last_visible = b.add(queries, offset)?;
            let (visible, hidden) =
                (b.binary(Binary::LessOrEqual, keys, last_visible)?, b.scalar_like(q, f64::NEG_INFINITY)?);
            scores = b.select(visible, scores, hidden)?;
        }
        let mut weights = b.softmax(scores, 3)?;
        if self.zero_masked_rows {
            let (undefined, zero) = (b.unary(Unary::IsNan, weights)?, b.scalar_like(q, 0.0)?);
            weights = b.select(undefined, zero, weights)?;
        }
        let mixed = b.matmul(weights, v)?;
        Ok(vec![b.transpose(mixed, &[0, 2, 1, 3])?])
    }

    fn work(&self, _: &[&Type], _: &[&Type]) -> Dim {
        let [q, k, v] = &self.views;
        q.dims[..3].iter().product::<Dim>() * &k.dims[2] * (&q.dims[3] + &v.dims[3]) * 2
    }
}

impl Attention {
    /// Plain attention over dense Q, K and V of shape `[batch, heads, positions, width]`.
    pub fn over(b: &Builder, operands: [ValueId; 3], scale: f32) -> Self {
        Self { views: operands.map(|x| View::dense(b.dims(x))), scale, causal_offset: None, zero_masked_rows: false }
    }
}
