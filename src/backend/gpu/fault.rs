//! How a kernel tells the host about bad data. It fills a small record instead of touching memory that is not its
//! own, so the request fails and the device goes on working.

use crate::error;
use crate::error::Error;
use crate::ir::ops::{outside_axis, outside_table};

/// The failed step plus one as an `i32`, the kind as an `i32`, and two `i64` for the message. All zeros at rest.
pub(super) type Record = [u8; 24];

#[derive(Clone, Copy)]
pub(super) enum FaultKind {
    IndexOutsideAxis,
    IndexOutsideTable,
    DivisionByZero,
    NegativeLength,
    WrongTotalLength,
    MisplacedBag,
}

impl FaultKind {
    /// In order, with their names in kernels.
    pub const ALL: [(Self, &str); 6] = [
        (Self::IndexOutsideAxis, "INDEX_OUTSIDE_AXIS"),
        (Self::IndexOutsideTable, "INDEX_OUTSIDE_TABLE"),
        (Self::DivisionByZero, "DIVISION_BY_ZERO"),
        (Self::NegativeLength, "NEGATIVE_LENGTH"),
        (Self::WrongTotalLength, "WRONG_TOTAL_LENGTH"),
        (Self::MisplacedBag, "MISPLACED_BAG"),
    ];
}

/// The step that failed and why, if one did.
pub(super) fn decode(record: &Record) -> Option<(usize, Error)> {
    let [step, kind]: [u32; 2] = bytemuck::pod_read_unaligned(&record[..8]);
    let [found, limit]: [i64; 2] = bytemuck::pod_read_unaligned(&record[8..]);
    let step = step.checked_sub(1)? as usize;
    let error = match FaultKind::ALL.get(kind as usize).map(|&(kind, _)| kind) {
        Some(FaultKind::IndexOutsideAxis) => outside_axis(found, limit as usize),
        Some(FaultKind::IndexOutsideTable) => outside_table(found, limit as usize),
        Some(FaultKind::DivisionByZero) => error!(InvalidData, "integer division by zero"),
        Some(FaultKind::NegativeLength) => error!(InvalidData, "bag {limit} has the length {found}"),
        Some(FaultKind::WrongTotalLength) => {
            error!(InvalidData, "the lengths add up to {found}, and there are {limit} indices")
        }
        Some(FaultKind::MisplacedBag) => {
            error!(InvalidData, "expected bag {limit} to start among the indices and after the last, found {found}")
        }
        None => error!(Internal, "the device reported the unknown fault {kind}"),
    };
    Some((step, error))
}
