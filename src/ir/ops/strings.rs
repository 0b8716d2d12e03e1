//! Operators on text.

use std::collections::HashSet;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::error;
use crate::error::Result;
use crate::ir::evaluation::advance;
use crate::ir::{Evaluation, Inference, Operator, ravel};
use crate::limits::memory;
use crate::tensor::{DType, Dim, Number, Shape, Symbol, Tensor, Type, Value};

/// Makes a single output of strings, element by element from its flat index.
fn compute_strings(shape: &[usize], mut element: impl FnMut(usize) -> String) -> Result<Tensor> {
    Tensor::from_string_fn(shape, |index| Ok(element(index).into()))
}

/// A regular expression, which compiled files store as its text.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(Regex);

impl std::ops::Deref for Pattern {
    type Target = Regex;
    fn deref(&self) -> &Regex {
        &self.0
    }
}

impl TryFrom<String> for Pattern {
    type Error = regex::Error;
    fn try_from(text: String) -> Result<Self, regex::Error> {
        Regex::new(&text).map(Self)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.as_str().to_owned()
    }
}

/// Compiles a pattern in RE2's syntax, whose classes `\d`, `\s`, `\w` and boundary `\b` know only ASCII.
fn compile(pattern: &str) -> Result<Pattern> {
    let (mut translated, mut characters) = (String::new(), pattern.chars());
    while let Some(character) = characters.next() {
        if character != '\\' {
            translated.push(character);
            continue;
        }
        match characters.next() {
            Some('d') => translated.push_str("[0-9]"),
            Some('D') => translated.push_str("[^0-9]"),
            Some('s') => translated.push_str(r"[\t\n\f\r ]"),
            Some('S') => translated.push_str(r"[^\t\n\f\r ]"),
            Some('w') => translated.push_str("[[:word:]]"),
            Some('W') => translated.push_str("[[:^word:]]"),
            Some('b') => translated.push_str(r"(?-u:\b)"),
            Some('B') => translated.push_str(r"(?-u:\B)"),
            Some(literal @ ('<' | '>')) => translated.push(literal),
            other => translated.extend(Some('\\').into_iter().chain(other)),
        }
    }
    Regex::new(&translated)
        .map(Pattern)
        .map_err(|cause| error!(InvalidModel, "the pattern {pattern:?} is not valid: {cause}"))
}

/// Appends the second input's strings to the first's, with broadcasting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StringConcat;

impl Operator for StringConcat {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let dims = cx.broadcast(&cx.typed(0, DType::String)?.dims, &cx.typed(1, DType::String)?.dims)?;
        cx.one(DType::String, dims)
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (a, b, shape) = (cx.tensor(0)?, cx.tensor(1)?, cx.output_shape(0)?);
        let (heads, tails) = (a.strings()?, b.strings()?);
        let mut position = Shape::from_elem(0, shape.len());
        let joined = Tensor::from_string_fn(&shape, |_| {
            let (head, tail) = (&heads[ravel(&position, a.shape())], &tails[ravel(&position, b.shape())]);
            advance(&mut position, &shape);
            memory::check_room(head.len() + tail.len(), 1).map(|()| head.clone() + tail)
        })?;
        Ok(vec![joined.into()])
    }
}

/// Whether each string matches a pattern as a whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FullMatch(Table<Pattern>);

impl FullMatch {
    pub fn new(pattern: &str) -> Result<Self> {
        // Checked alone first, since the group around it could balance stray parentheses.
        compile(pattern)?;
        Ok(Self(compile(&format!(r"\A(?:{pattern})\z"))?.into()))
    }
}

impl Operator for FullMatch {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(DType::Bool, cx.typed(0, DType::String)?.dims.clone())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let strings = cx.tensor(0)?.strings()?;
        cx.compute(|index| Ok(Number::Int(self.0.is_match(&strings[index]).into())))
    }
}

/// How a string is cut into pieces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Splitter {
    /// At runs of white space, at most `limit` times.
    Whitespace { limit: usize },
    /// At each delimiter, at most `limit` times.
    Delimiter { delimiter: String, limit: usize },
    /// The pieces are the matches of a pattern.
    Matches(Table<Pattern>),
    /// At the matches of each pattern in turn.
    Separators(Table<Vec<Pattern>>),
}

impl Splitter {
    pub fn matches(pattern: &str) -> Result<Self> {
        Ok(Self::Matches(compile(pattern)?.into()))
    }

    pub fn separators(patterns: &[String]) -> Result<Self> {
        Ok(Self::Separators(patterns.iter().map(|pattern| compile(pattern)).collect::<Result<Vec<_>>>()?.into()))
    }

    fn split<'a>(&self, text: &'a str) -> Vec<&'a str> {
        match self {
            Self::Whitespace { limit } => {
                let (mut pieces, mut rest) = (Vec::new(), text.trim());
                while pieces.len() < *limit
                    && let Some((piece, later)) = rest.split_once(char::is_whitespace)
                {
                    pieces.push(piece);
                    rest = later.trim_start();
                }
                pieces.extend((!rest.is_empty()).then_some(rest));
                pieces
            }
            Self::Delimiter { delimiter, limit } => text.splitn(limit.saturating_add(1), delimiter).collect(),
            Self::Matches(pattern) => pattern.find_iter(text).map(|found| found.as_str()).collect(),
            Self::Separators(patterns) => patterns.iter().fold(vec![text], |pieces, pattern| {
                pieces.into_iter().flat_map(|piece| pattern.split(piece)).collect()
            }),
        }
    }
}

/// Gives each string's pieces along a new last axis, and their int64 number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StringSplit {
    pub splitter: Splitter,
    /// Pieces with fewer characters are dropped.
    pub shortest: usize,
    /// Fills the new axis after a string's last piece.
    pub padding: String,
    /// The size of the new axis.
    pub most_pieces: Symbol,
}

impl Operator for StringSplit {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let mut x = cx.typed(0, DType::String)?.clone();
        let counts = x.with_dtype(DType::I64);
        x.dims.push(self.most_pieces.into());
        Ok(vec![x.into(), counts.into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        // Each byte may become a piece, in a list that doubles as it grows.
        memory::check_room(x.strings()?.iter().map(|text| text.len() + 2).sum(), 2 * size_of::<&str>())?;
        let mut rows: Vec<Vec<&str>> = x.strings()?.iter().map(|text| self.splitter.split(text)).collect();
        rows.iter_mut().for_each(|row| row.retain(|piece| piece.chars().count() >= self.shortest));
        let width = rows.iter().map(Vec::len).max().unwrap_or(0);
        let shape: Shape = x.shape().iter().copied().chain([width]).collect();
        let piece = |index: usize| rows[index / width].get(index % width).copied().unwrap_or(&self.padding).to_owned();
        let counts = Tensor::from_fn(DType::I64, x.shape(), |index| Ok(Number::Int(rows[index].len() as i128)))?;
        Ok(vec![compute_strings(&shape, piece)?.into(), counts.into()])
    }

    fn binds(&self) -> &[Symbol] {
        std::slice::from_ref(&self.most_pieces)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LetterCase {
    Unchanged,
    Lower,
    Upper,
}

impl LetterCase {
    /// Maps each character to exactly one, as C's locales do.
    pub fn apply(self, text: &str) -> String {
        let one = |character: char| match self {
            Self::Lower => character.to_lowercase().next().unwrap_or(character),
            Self::Upper if character.to_uppercase().len() == 1 => character.to_uppercase().next().unwrap_or(character),
            _ => character,
        };
        text.chars().map(one).collect()
    }
}

/// Drops the stop words from a list of strings and changes the case of the rest. If none remains, the result is one
/// empty string.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StringNormalize {
    pub stop_words: Table<HashSet<String>>,
    /// The case in which strings are compared with the stop words.
    pub compared_in: LetterCase,
    pub case: LetterCase,
    pub len: Symbol,
}

impl Operator for StringNormalize {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.typed(0, DType::String)?;
        cx.one(DType::String, vec![Dim::from(self.len)])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let kept =
            cx.tensor(0)?.strings()?.iter().filter(|text| !self.stop_words.contains(&self.compared_in.apply(text)));
        let mut kept: Vec<String> = kept.map(|text| self.case.apply(text)).collect();
        kept.resize(kept.len().max(1), String::new());
        Ok(vec![Tensor::from_strings(&[kept.len()], kept)?.into()])
    }

    fn binds(&self) -> &[Symbol] {
        std::slice::from_ref(&self.len)
    }
}

/// Reads numbers from strings. Text that is no number fails the run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParseNumbers {
    pub to: DType,
}

impl Operator for ParseNumbers {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        crate::check!(self.to.is_numeric(), UnsupportedDataType, "cannot convert strings to {}", self.to)?;
        cx.one(self.to, cx.typed(0, DType::String)?.dims.clone())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let strings = cx.tensor(0)?.strings()?;
        cx.compute(|index| {
            let text = strings[index].trim();
            let whole = text.parse().ok().filter(|_| !self.to.is_float()).map(Number::Int);
            let number = whole.or_else(|| text.parse().ok().map(Number::Float));
            number.ok_or_else(|| error!(InvalidData, "expected a number, found {text:?}"))
        })
    }
}

/// Writes numbers in plain notation, with the fewest digits that read back as the same value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormatNumbers;

impl Operator for FormatNumbers {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(DType::String, cx.numeric(0)?.dims.clone())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        let numbers = x.numbers()?;
        let strings = compute_strings(x.shape(), |index| match numbers.get(index) {
            Number::Int(value) => value.to_string(),
            Number::Float(f64::INFINITY) => "INF".to_owned(),
            Number::Float(f64::NEG_INFINITY) => "-INF".to_owned(),
            Number::Float(value) if x.dtype() == DType::F64 => value.to_string(),
            Number::Float(value) => (value as f32).to_string(),
        })?;
        Ok(vec![strings.into()])
    }
}

/// Writes each number with six decimals, as C's `%f` does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormatDecimals;

impl Operator for FormatDecimals {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        FormatNumbers.infer(cx)
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (shape, numbers) = (cx.tensor(0)?.shape(), cx.tensor(0)?.numbers()?);
        Ok(vec![compute_strings(shape, |index| format!("{:.6}", numbers.float(index)).to_lowercase())?.into()])
    }
}
