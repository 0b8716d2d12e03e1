//! The normal form behind [`Dim`]: a sum of integer multiples of products of atoms.

use std::fmt;

use smallvec::SmallVec;

use super::{Bindings, Dim, Symbol};

/// A factor that arithmetic cannot take apart.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Atom {
    Symbol(Symbol),
    FloorDiv(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
    /// The second size where the first is 1, else the first.
    Broadcast(Dim, Dim),
    /// Sums that would be too long when multiplied out.
    Product(Dim, Dim),
}

/// A coefficient times sorted atoms; with no atoms, the constant.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Term {
    pub atoms: SmallVec<[Atom; 2]>,
    pub coefficient: i64,
}

/// Distinct terms with non-zero coefficients, highest degree first.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Polynomial {
    /// The number of atoms when written out, which is what evaluating or comparing costs.
    pub complexity: u32,
    pub bounds: (i64, i64),
    pub terms: Vec<Term>,
}

pub(super) fn floor_div(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(if a % b != 0 && (a < 0) != (b < 0) { quotient - 1 } else { quotient })
}

/// Interval arithmetic, in which the ends of `i64` stand for the infinities.
mod interval {
    pub type Interval = (i64, i64);

    pub fn add(a: Interval, b: Interval) -> Interval {
        let end =
            |x: i64, y: i64, infinity| if x == infinity || y == infinity { infinity } else { x.saturating_add(y) };
        (end(a.0, b.0, i64::MIN), end(a.1, b.1, i64::MAX))
    }

    pub fn multiply(a: Interval, b: Interval) -> Interval {
        let product = |x: i64, y: i64| match x.saturating_mul(y) {
            product if product == -i64::MAX => i64::MIN,
            product => product,
        };
        let corners = [product(a.0, b.0), product(a.0, b.1), product(a.1, b.0), product(a.1, b.1)];
        corners.into_iter().fold((i64::MAX, i64::MIN), |(low, high), corner| (low.min(corner), high.max(corner)))
    }
}

impl Atom {
    pub fn operands(&self) -> Option<(&Dim, &Dim)> {
        match self {
            Self::Symbol(_) => None,
            Self::FloorDiv(a, b) | Self::Min(a, b) | Self::Max(a, b) | Self::Broadcast(a, b) | Self::Product(a, b) => {
                Some((a, b))
            }
        }
    }

    fn bounds(&self) -> (i64, i64) {
        let (a, b) = self.operands().map_or(((0, 0), (0, 0)), |(a, b)| (a.bounds(), b.bounds()));
        match self {
            Self::Symbol(symbol) => symbol.bounds(),
            Self::FloorDiv(..) if b.0 == b.1 && b.0 > 0 => {
                let end = |x: i64| if x == i64::MIN || x == i64::MAX { x } else { x.div_euclid(b.0) };
                (end(a.0), end(a.1))
            }
            Self::FloorDiv(..) if b.0 >= 0 => (a.0.min(0), a.1.max(0)),
            Self::FloorDiv(..) => (i64::MIN, i64::MAX),
            Self::Product(..) => interval::multiply(a, b),
            Self::Min(..) => (a.0.min(b.0), a.1.min(b.1)),
            Self::Max(..) => (a.0.max(b.0), a.1.max(b.1)),
            Self::Broadcast(..) => (a.0.min(b.0).max(0), a.1.max(b.1).min(Symbol::MAX_SIZE)),
        }
    }

    fn evaluate(&self, bindings: &Bindings) -> Option<i64> {
        match self {
            Self::Symbol(symbol) => bindings.get(*symbol),
            Self::FloorDiv(a, b) => floor_div(a.evaluate(bindings)?, b.evaluate(bindings)?),
            Self::Product(a, b) => a.evaluate(bindings)?.checked_mul(b.evaluate(bindings)?),
            Self::Min(a, b) => Some(a.evaluate(bindings)?.min(b.evaluate(bindings)?)),
            Self::Max(a, b) => Some(a.evaluate(bindings)?.max(b.evaluate(bindings)?)),
            Self::Broadcast(a, b) => match a.evaluate(bindings)? {
                1 => b.evaluate(bindings),
                size => Some(size),
            },
        }
    }
}

impl Term {
    pub fn times(&self, other: &Self) -> Self {
        let mut atoms: SmallVec<[Atom; 2]> = self.atoms.iter().chain(&other.atoms).cloned().collect();
        atoms.sort();
        Self { atoms, coefficient: self.coefficient.saturating_mul(other.coefficient) }
    }

    /// The quotient, if `divisor` is a factor of this term.
    pub fn over(&self, divisor: &Self) -> Option<Self> {
        let mut atoms = self.atoms.clone();
        for atom in &divisor.atoms {
            atoms.remove(atoms.iter().position(|candidate| candidate == atom)?);
        }
        let whole = self.coefficient.checked_rem(divisor.coefficient)? == 0;
        whole.then(|| Self { atoms, coefficient: self.coefficient / divisor.coefficient })
    }
}

impl Polynomial {
    pub fn new(mut terms: Vec<Term>) -> Self {
        terms.sort_by(|a, b| b.atoms.len().cmp(&a.atoms.len()).then_with(|| a.atoms.cmp(&b.atoms)));
        terms.dedup_by(|next, kept| {
            let alike = next.atoms == kept.atoms;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        let term_bounds = |term: &Term| {
            term.atoms.iter().map(Atom::bounds).fold((term.coefficient, term.coefficient), interval::multiply)
        };
        let bounds = terms.iter().map(term_bounds).fold((0, 0), interval::add);
        let complexity = (terms.iter().flat_map(|term| &term.atoms))
            .map(|atom| atom.operands().map_or(1, |(a, b)| a.complexity().saturating_add(b.complexity() + 1)))
            .fold(0, u32::saturating_add);
        Self { complexity, bounds, terms }
    }

    pub fn evaluate(&self, bindings: &Bindings) -> Option<i64> {
        self.terms.iter().try_fold(0i64, |sum, term| {
            let mut factors = term.atoms.iter();
            sum.checked_add(factors.try_fold(term.coefficient, |all, atom| all.checked_mul(atom.evaluate(bindings)?))?)
        })
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(f, "{symbol:?}"),
            Self::FloorDiv(a, b) => write!(f, "div({a}, {b})"),
            Self::Product(a, b) => write!(f, "({a})*({b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
            Self::Broadcast(a, b) => write!(f, "broadcast({a}, {b})"),
        }
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, term) in self.terms.iter().enumerate() {
            f.write_str(if term.coefficient < 0 { "-" } else { ["", "+"][usize::from(index > 0)] })?;
            let magnitude = term.coefficient.unsigned_abs();
            let number = (magnitude != 1 || term.atoms.is_empty()).then(|| magnitude.to_string());
            let factors: Vec<String> = number.into_iter().chain(term.atoms.iter().map(Atom::to_string)).collect();
            f.write_str(&factors.join("*"))?;
        }
        Ok(())
    }
}
