//! Symbolic sizes.
//!
//! A [`Dim`] is an integer expression over [`Symbol`]s, kept in a normal form so that `==` finds most equal sizes:
//! `(batch * 12 * seq) / (batch * seq)` is `12`. Two sizes that compare unequal may still be equal in a run.

use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use smallvec::smallvec;

use super::polynomial::{Atom, Polynomial, Term, floor_div};
use super::{Bindings, Symbol};

/// A size, offset or other small integer that may depend on a run's inputs.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Form);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Form {
    Fixed(i64),
    Symbolic(Arc<Polynomial>),
    /// Grew past [`Dim::MAX_COMPLEXITY`]; has no value.
    Intractable,
}

impl Dim {
    pub(crate) const ZERO: Self = Self(Form::Fixed(0));
    pub(crate) const ONE: Self = Self(Form::Fixed(1));
    /// Bounds the time that a size takes to compare and evaluate, and the depth of that recursion.
    const MAX_COMPLEXITY: u32 = 600;
    /// A product that would be longer than this when multiplied out keeps its factors.
    const MAX_EXPANSION: u32 = 150;

    pub(crate) fn as_fixed(&self) -> Option<i64> {
        if let Form::Fixed(value) = self.0 { Some(value) } else { None }
    }

    /// The value, if it is fixed and not negative.
    pub fn as_usize(&self) -> Option<usize> {
        usize::try_from(self.as_fixed()?).ok()
    }

    /// The symbol, if that is all there is.
    pub fn as_symbol(&self) -> Option<Symbol> {
        if let Some(Atom::Symbol(symbol)) = self.as_atom() { Some(*symbol) } else { None }
    }

    pub(crate) fn is_one(&self) -> bool {
        self.as_fixed() == Some(1)
    }

    /// Whether the expression grew too large to keep. The graph builder refuses such sizes.
    pub(crate) fn is_intractable(&self) -> bool {
        self.0 == Form::Intractable
    }

    /// A least and a greatest value that hold in every run.
    pub(crate) fn bounds(&self) -> (i64, i64) {
        match &self.0 {
            Form::Fixed(value) => (*value, *value),
            Form::Symbolic(polynomial) => polynomial.bounds,
            Form::Intractable => (i64::MIN, i64::MAX),
        }
    }

    /// Whether `self <= other` is proven for every run.
    pub(crate) fn is_at_most(&self, other: &Self) -> bool {
        self.bounds().1 <= other.bounds().0 || (other - self).bounds().0 >= 0
    }

    /// `None` on an unbound symbol, an overflow or a division by zero.
    #[inline]
    pub(crate) fn evaluate(&self, bindings: &Bindings) -> Option<i64> {
        match &self.0 {
            Form::Fixed(value) => Some(*value),
            Form::Symbolic(polynomial) => polynomial.evaluate(bindings),
            Form::Intractable => None,
        }
    }

    /// Calls `visit` on each mention of a symbol.
    pub(crate) fn for_each_symbol(&self, visit: &mut dyn FnMut(Symbol)) {
        let Form::Symbolic(polynomial) = &self.0 else { return };
        for atom in polynomial.terms.iter().flat_map(|term| &term.atoms) {
            if let Atom::Symbol(symbol) = atom {
                visit(*symbol);
            } else if let Some((a, b)) = atom.operands() {
                a.for_each_symbol(visit);
                b.for_each_symbol(visit);
            }
        }
    }

    /// The quotient, rounded toward minus infinity.
    #[must_use]
    pub(crate) fn floor_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        if let Some(quotient) = self.as_fixed().zip(divisor.as_fixed()).and_then(|(a, b)| floor_div(a, b)) {
            return quotient.into();
        }
        match divisor.as_fixed() {
            Some(divisor) if divisor > 0 && !self.is_intractable() => self.floor_div_by_constant(divisor),
            _ => self.exact_div(&divisor).unwrap_or_else(|| Self::atom(Atom::FloorDiv(self.clone(), divisor))),
        }
    }

    /// The quotient, rounded toward plus infinity.
    #[must_use]
    pub(crate) fn ceil_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        if divisor.bounds().0 > 0 { (self + &divisor - 1).floor_div(divisor) } else { -(-self).floor_div(divisor) }
    }

    /// The remainder with the sign of the divisor.
    #[must_use]
    pub(crate) fn modulo(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        self - self.floor_div(&divisor) * divisor
    }

    /// The quotient, if `divisor` is a factor whatever the symbols are.
    pub(crate) fn exact_div(&self, divisor: &Self) -> Option<Self> {
        let leading = divisor.terms()?.into_iter().next()?;
        let (mut quotient, mut remainder) = (Self::ZERO, self.clone());
        for _ in 0..Self::MAX_COMPLEXITY {
            let Some(next) = remainder.terms()?.into_iter().next() else { return Some(quotient) };
            let step = Self::from_terms(vec![next.over(&leading)?]);
            remainder = remainder - &step * divisor;
            quotient = quotient + step;
        }
        None
    }

    /// The smaller of two sizes. (`Ord::min` would compare their spelling.)
    #[must_use]
    pub(crate) fn at_most(&self, limit: impl Into<Self>) -> Self {
        let limit = limit.into();
        match (self.is_at_most(&limit), limit.is_at_most(self)) {
            (true, _) => self.clone(),
            (_, true) => limit,
            _ => Self::commutative(Atom::Min, self, &limit),
        }
    }

    /// The larger of two sizes.
    #[must_use]
    pub(crate) fn at_least(&self, limit: impl Into<Self>) -> Self {
        let limit = limit.into();
        match (self.is_at_most(&limit), limit.is_at_most(self)) {
            (_, true) => self.clone(),
            (true, _) => limit,
            _ => Self::commutative(Atom::Max, self, &limit),
        }
    }

    /// `negative` where this value is below zero, else `otherwise`.
    #[must_use]
    pub(crate) fn if_negative(&self, negative: &Self, otherwise: &Self) -> Self {
        match self.bounds() {
            (_, high) if high < 0 => negative.clone(),
            (low, _) if low >= 0 => otherwise.clone(),
            _ => otherwise + self.at_most(0).at_least(-1) * (otherwise - negative),
        }
    }

    /// 1 where the two are equal, else 0.
    #[must_use]
    pub(crate) fn equals(&self, other: &Self) -> Self {
        if self.bounds().1 < other.bounds().0 || other.bounds().1 < self.bounds().0 {
            return Self::ZERO;
        }
        let difference = self - other;
        Self::ONE - difference.at_least(-&difference).at_least(0).at_most(1)
    }

    /// The size that two sizes broadcast to, given that they are equal or one of them is 1.
    #[must_use]
    pub(crate) fn broadcast(&self, other: &Self) -> Self {
        if self.yields_to(other) {
            other.clone()
        } else if other.yields_to(self) {
            self.clone()
        } else {
            Self::commutative(Atom::Broadcast, self, other)
        }
    }

    /// An equal expression, shorter if that can be proven. Clamps that guard against an empty axis often change
    /// nothing: `max(0, s + min(1, s) - 1)` is `s`. Each size is tried as 0 and as at least 1.
    #[must_use]
    pub(crate) fn simplified(&self) -> Self {
        const MAX_SYMBOLS: usize = 4;
        let mut sizes = Vec::new();
        self.for_each_symbol(&mut |symbol| {
            sizes.extend((symbol.bounds().0 == 0 && !sizes.contains(&symbol)).then_some(symbol))
        });
        let is_plain = self.terms().iter().flatten().flat_map(|term| &term.atoms).all(|atom| atom.operands().is_none());
        if is_plain || sizes.len() > MAX_SYMBOLS {
            return self.clone();
        }
        sizes.into_iter().fold(self.clone(), |best, size| {
            let shifted = |dim: &Self, by: i64| dim.substituted(size, &(Self::from(size) + by));
            let candidate = shifted(&shifted(&best, 1), -1);
            let at_zero = candidate.substituted(size, &Self::ZERO);
            let is_equal = !at_zero.is_intractable() && at_zero == best.substituted(size, &Self::ZERO);
            if is_equal && candidate.complexity() < best.complexity() { candidate } else { best }
        })
    }

    fn substituted(&self, symbol: Symbol, value: &Self) -> Self {
        let inside = |dim: &Self| dim.substituted(symbol, value);
        let factor = |atom: &Atom| match atom {
            Atom::Symbol(own) if *own == symbol => value.clone(),
            Atom::Symbol(own) => Self::from(*own),
            Atom::FloorDiv(a, b) => inside(a).floor_div(inside(b)),
            Atom::Product(a, b) => inside(a) * inside(b),
            Atom::Min(a, b) => inside(a).at_most(inside(b)),
            Atom::Max(a, b) => inside(a).at_least(inside(b)),
            Atom::Broadcast(a, b) => inside(a).broadcast(&inside(b)),
        };
        let term = |term: &Term| term.atoms.iter().map(factor).product::<Self>() * term.coefficient;
        self.terms().map_or(self.clone(), |terms| terms.iter().map(term).sum())
    }

    /// Whether `other` is the result of broadcasting the two whenever that is allowed at all.
    fn yields_to(&self, other: &Self) -> bool {
        let is_clamp_of = |a: &Self, b: &Self| a == other && b.bounds().0 >= 1;
        self == other
            || self.is_one()
            || other.bounds().0 > 1
            || other.bounds().1 < 1
            || matches!(other.as_atom(), Some(Atom::Broadcast(a, b)) if a == self || b == self)
            || matches!(self.as_atom(), Some(Atom::Min(a, b)) if is_clamp_of(a, b) || is_clamp_of(b, a))
    }

    fn floor_div_by_constant(&self, divisor: i64) -> Self {
        let (mut whole, mut rest) = (Vec::new(), Vec::new());
        for term in self.terms().unwrap_or_default() {
            let splits = term.atoms.is_empty() || term.coefficient % divisor == 0;
            let taken = if splits { term.coefficient.div_euclid(divisor) } else { 0 };
            let left = if splits { term.coefficient.rem_euclid(divisor) } else { term.coefficient };
            whole.push(Term { atoms: term.atoms.clone(), coefficient: taken });
            rest.push(Term { coefficient: left, ..term });
        }
        let (whole, rest) = (Self::from_terms(whole), Self::from_terms(rest));
        if rest.bounds().0 >= 0 && rest.bounds().1 < divisor {
            return whole;
        }
        // (x / a + k) / b is (x + k * a) / (a * b), which keeps a chain of strided layers short.
        let constant = rest.terms().unwrap_or_default().pop().filter(|term| term.atoms.is_empty());
        let constant = constant.map_or(0, |term| term.coefficient);
        if let Some(Atom::FloorDiv(inner, first)) = (&rest - constant).as_atom()
            && let Some(both) = first.as_fixed().filter(|&first| first > 0).and_then(|first| first.checked_mul(divisor))
        {
            return whole + (inner + first * constant).floor_div(both);
        }
        whole + Self::atom(Atom::FloorDiv(rest, divisor.into()))
    }

    /// The number of symbols and functions in the expression.
    pub(crate) fn complexity(&self) -> u32 {
        match &self.0 {
            Form::Fixed(_) => 0,
            Form::Symbolic(polynomial) => polynomial.complexity,
            Form::Intractable => Self::MAX_COMPLEXITY,
        }
    }

    fn commutative(make: fn(Self, Self) -> Atom, a: &Self, b: &Self) -> Self {
        Self::atom(if a <= b { make(a.clone(), b.clone()) } else { make(b.clone(), a.clone()) })
    }

    pub(super) fn atom(atom: Atom) -> Self {
        Self::from_terms(vec![Term { atoms: smallvec![atom], coefficient: 1 }])
    }

    fn as_atom(&self) -> Option<&Atom> {
        let Form::Symbolic(polynomial) = &self.0 else { return None };
        match polynomial.terms.as_slice() {
            [Term { atoms, coefficient: 1 }] if atoms.len() == 1 => atoms.first(),
            _ => None,
        }
    }

    pub(super) fn terms(&self) -> Option<Vec<Term>> {
        match &self.0 {
            Form::Fixed(0) => Some(Vec::new()),
            Form::Fixed(value) => Some(vec![Term { atoms: smallvec![], coefficient: *value }]),
            Form::Symbolic(polynomial) => Some(polynomial.terms.clone()),
            Form::Intractable => None,
        }
    }

    fn from_terms(terms: Vec<Term>) -> Self {
        let polynomial = Polynomial::new(terms);
        Self(match polynomial.complexity {
            0 => Form::Fixed(polynomial.terms.first().map_or(0, |term| term.coefficient)),
            1..=Self::MAX_COMPLEXITY => Form::Symbolic(Arc::new(polynomial)),
            _ => Form::Intractable,
        })
    }

    fn combine(&self, other: &Self, terms: impl FnOnce(Vec<Term>, Vec<Term>) -> Vec<Term>) -> Self {
        self.terms().zip(other.terms()).map_or(Self(Form::Intractable), |(a, b)| Self::from_terms(terms(a, b)))
    }

    fn plus(&self, other: &Self) -> Self {
        match (&self.0, &other.0) {
            (Form::Fixed(a), Form::Fixed(b)) => a.saturating_add(*b).into(),
            (Form::Fixed(0), _) => other.clone(),
            (_, Form::Fixed(0)) => self.clone(),
            _ => self.combine(other, |mut terms, more| {
                terms.extend(more);
                terms
            }),
        }
    }

    fn minus(&self, other: &Self) -> Self {
        if self == other && !self.is_intractable() { Self::ZERO } else { self.plus(&-other) }
    }

    fn times(&self, other: &Self) -> Self {
        match (&self.0, &other.0) {
            (Form::Fixed(a), Form::Fixed(b)) => a.saturating_mul(*b).into(),
            (Form::Fixed(1), _) => other.clone(),
            (_, Form::Fixed(1)) => self.clone(),
            _ => {
                let expanded =
                    self.combine(other, |a, b| a.iter().flat_map(|a| b.iter().map(|b| a.times(b))).collect());
                let longest = Self::MAX_EXPANSION.max(self.complexity() + other.complexity() + 1);
                if expanded.complexity() <= longest { expanded } else { Self::commutative(Atom::Product, self, other) }
            }
        }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $implementation:ident),+) => {$(
        impl<T: Into<Dim>> $operator<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$implementation(&other.into())
            }
        }

        impl<T: Into<Dim>> $operator<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$implementation(&other.into())
            }
        }
    )+};
}

operators!(Add add plus, Sub sub minus, Mul mul times);

impl Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

impl Neg for Dim {
    type Output = Self;
    fn neg(self) -> Self {
        -&self
    }
}

impl<T: Into<Self>> std::iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(factors: I) -> Self {
        factors.fold(Self::ONE, |product, factor| product * factor)
    }
}

impl<T: Into<Self>> std::iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(terms: I) -> Self {
        terms.fold(Self::ZERO, |sum, term| sum + term)
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Form::Fixed(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Self::atom(Atom::Symbol(symbol))
    }
}

impl From<&Self> for Dim {
    fn from(dim: &Self) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Fixed(value) => write!(f, "{value}"),
            Form::Symbolic(polynomial) => polynomial.fmt(f),
            Form::Intractable => f.write_str("?"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn size(index: u32) -> Dim {
        Symbol::size(index).into()
    }

    #[test]
    fn sizes_of_ordinary_models_simplify() {
        let (batch, length, past) = (size(0), size(1), size(2));
        let total = &length + &past;
        assert_eq!((&batch * &total * 768).floor_div(&batch * &total * 64), 12.into());
        assert_eq!(length.at_most(i64::MAX), length);
        assert_eq!(length.at_most(512).broadcast(&length), length);
        assert_eq!(batch.equals(&(-1).into()), Dim::ZERO);
        assert_eq!((&length + length.at_most(1) - 1).at_least(0).simplified(), length);
        assert_eq!(length.broadcast(&length.at_least(1)).simplified(), length);
        let halve = |size: Dim| (size - 1).floor_div(2) + 1;
        assert_eq!(halve(halve(length.clone())), length.ceil_div(4));
    }

    #[test]
    fn runaway_expressions_stop_growing() {
        let grown = (0..200).fold(size(0), |dim, _| dim.at_most(size(1)) + dim.at_least(size(2)));
        assert!(grown.is_intractable());
    }

    #[test]
    fn a_product_of_many_sums_keeps_its_value() {
        let product: Dim = (0..12).map(|index| size(index) + size(index + 12) - 1).product();
        assert_eq!(product.evaluate(&Bindings::uniform(2)), Some(3i64.pow(12)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn simplifying_keeps_the_value(
            values in (0..40i64, 0..40i64, -40..40i64),
            constants in [-9..9i64, 1..9i64],
            steps in prop::collection::vec((0..10u8, any::<prop::sample::Index>(), any::<prop::sample::Index>()), 1..7),
        ) {
            let mut bindings = Bindings::default();
            let mut known: Vec<(Dim, i64)> = constants.iter().map(|&value| (value.into(), value)).collect();
            for (symbol, value) in [(Symbol::size(0), values.0), (Symbol::size(1), values.1), (Symbol::integer(2), values.2)] {
                bindings.bind(symbol, value);
                known.push((symbol.into(), value));
            }
            for (operation, first, second) in steps {
                let ((a, x), (b, y)) = (first.get(&known).clone(), second.get(&known).clone());
                let (dim, value) = match operation {
                    0 => (a + b, x + y),
                    1 => (a - b, x - y),
                    2 if x.abs().max(y.abs()) < 1000 => (a * b, x * y),
                    3 if y != 0 => (a.floor_div(b), (x as f64 / y as f64).floor() as i64),
                    4 if y != 0 => (a.ceil_div(b), (x as f64 / y as f64).ceil() as i64),
                    5 if y > 0 => (a.modulo(b), x.rem_euclid(y)),
                    6 => (a.at_most(b), x.min(y)),
                    7 => (a.equals(&b), i64::from(x == y)),
                    8 => (a.if_negative(&b, &a), if x < 0 { y } else { x }),
                    _ => (a.at_least(b), x.max(y)),
                };
                if !dim.is_intractable() {
                    prop_assert_eq!(dim.evaluate(&bindings), Some(value), "{}", dim);
                    prop_assert_eq!(dim.simplified().evaluate(&bindings), Some(value), "{}", dim);
                    prop_assert!(dim.bounds().0 <= value && value <= dim.bounds().1, "{}", dim);
                    known.push((dim, value));
                }
            }
        }
    }
}
