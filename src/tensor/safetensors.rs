//! The element types as the safetensors format names them.

use safetensors::Dtype;

use super::DType;
use crate::error;
use crate::error::Result;

const TYPES: &[(Dtype, DType)] = &[
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::U16, DType::U16),
    (Dtype::I16, DType::I16),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::U64, DType::U64),
    (Dtype::I64, DType::I64),
    (Dtype::F8_E4M3, DType::F8E4M3Fn),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::Complex64),
];

impl DType {
    pub(crate) fn from_safetensors(dtype: Dtype) -> Result<Self> {
        let found = TYPES.iter().find(|(theirs, _)| *theirs == dtype);
        found.map(|&(_, ours)| ours).ok_or_else(|| error!(UnsupportedDataType, "the type {dtype} is not supported"))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn to_safetensors(self) -> Option<Dtype> {
        TYPES.iter().find(|(_, ours)| *ours == self).map(|&(theirs, _)| theirs)
    }
}
