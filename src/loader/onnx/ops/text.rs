//! Strings, and counting runs of words.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Node, Outputs, Rule};
use crate::error::Result;
use crate::ir::ops::{
    Binary, CountNgrams, FullMatch, LetterCase, Locate, Splitter, StringConcat, StringNormalize, StringSplit,
};
use crate::ir::{Builder, Relation};
use crate::tensor::{DType, Dim, Tensor};
use crate::{check, error};

pub(super) const RULES: &[Rule] = &[
    Rule::new("StringConcat", 20, |n, b| Ok(vec![b.apply(StringConcat, &n.inputs::<2>()?)?])),
    Rule::new("StringSplit", 20, split),
    Rule::new("StringNormalizer", 10, normalize),
    Rule::new("RegexFullMatch", 20, full_match),
    Rule::new("TfIdfVectorizer", 9, tf_idf),
];

pub(super) const MICROSOFT: &[Rule] = &[Rule::new("Tokenizer", 1, tokenize)];

fn full_match(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    Ok(vec![b.apply(FullMatch::new(&n.required::<String>("pattern")?)?, &[n.input(0)?])?])
}

fn split(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let limit = usize::try_from(n.attr_or::<i64>("maxsplit", -1)?).unwrap_or(usize::MAX);
    let splitter = match n.attr_or("delimiter", String::new())? {
        delimiter if delimiter.is_empty() => Splitter::Whitespace { limit },
        delimiter => Splitter::Delimiter { delimiter, limit },
    };
    let op = StringSplit { splitter, shortest: 0, padding: String::new(), most_pieces: b.new_size() };
    b.add_node(Arc::new(op), &[n.input(0)?])
}

fn tokenize(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    check!(!n.required::<bool>("mark")?, UnsupportedAttribute, "attribute \"mark\": only 0 is supported")?;
    let splitter = match n.attr::<Vec<String>>("separators")? {
        Some(separators) => Splitter::separators(&separators)?,
        None => Splitter::matches(&n.required::<String>("tokenexp")?)?,
    };
    let (shortest, padding) = (n.required::<usize>("mincharnum")?.max(1), n.required("pad_value")?);
    let op = StringSplit { splitter, shortest, padding, most_pieces: b.new_size() };
    Ok(vec![b.apply(op, &[n.input(0)?])?])
}

fn normalize(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    // Unicode's default mapping is that of every language but these.
    let locale = n.attr_or("locale", String::new())?;
    let is_special = matches!(locale.split(['_', '-', '.']).next(), Some("tr" | "az" | "lt"));
    check!(!is_special, UnsupportedAttribute, "attribute \"locale\": {locale:?} is not supported")?;
    let cases = [("NONE", LetterCase::Unchanged), ("LOWER", LetterCase::Lower), ("UPPER", LetterCase::Upper)];
    let compared_in = if n.attr_or("is_case_sensitive", false)? { LetterCase::Unchanged } else { LetterCase::Lower };
    let stop_words: HashSet<String> =
        n.attr_or("stopwords", Vec::<String>::new())?.iter().map(|word| compared_in.apply(word)).collect();
    let (x, case, len) = (n.input(0)?, n.choice("case_change_action", &cases)?, b.new_size());
    check!(matches!(b.rank(x), 1 | 2), InvalidModel, "expected a list or one row of strings, found {}", b.ty(x))?;
    let added: &[usize] = if b.rank(x) == 2 { &[0] } else { &[] };
    let list = b.squeeze(x, added)?;
    let kept = b.apply(StringNormalize { stop_words: stop_words.into(), compared_in, case, len }, &[list])?;
    Ok(vec![b.unsqueeze(kept, added)?])
}

/// The column of each run in `pool` whose length is to be counted.
fn ngram_columns(n: &Node<'_>, pool: &[i64], columns: &[usize]) -> Result<HashMap<Vec<i64>, usize>> {
    let counted = n.required::<usize>("min_gram_length")?..=n.required::<usize>("max_gram_length")?;
    let starts = n.required::<Vec<usize>>("ngram_counts")?;
    let (mut table, mut columns) = (HashMap::new(), columns.iter());
    for (length, &start) in (1..).zip(&starts) {
        let end = starts.get(length).copied().unwrap_or(pool.len());
        let runs = pool.get(start..end).filter(|runs| runs.len() % length == 0);
        let runs =
            runs.ok_or_else(|| error!(InvalidModel, "the pool has no whole {length}-grams from {start} to {end}"))?;
        for run in runs.chunks(length) {
            let column = columns.next().ok_or_else(|| error!(InvalidModel, "expected an index for each n-gram"))?;
            table.extend(counted.contains(&length).then(|| (run.to_vec(), *column)));
        }
    }
    Ok(table)
}

fn tf_idf(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let x = n.input(0)?;
    b.require("the rank of the input", &b.rank(x).into(), Relation::EqualOrOne, &Dim::from(2))?;
    let (tokens, pool) = if let Some(words) = n.attr::<Vec<String>>("pool_strings")? {
        let words = Tensor::from_strings(&[words.len()], words)?;
        let lookup = Locate::new(&words, false)?;
        let pool = lookup.positions(&words)?.ints()?;
        (b.apply(lookup, &[x])?, pool)
    } else {
        (b.cast(x, DType::I64)?, n.required::<&[i64]>("pool_int64s")?.to_vec())
    };
    let columns = n.required::<Vec<usize>>("ngram_indexes")?;
    let width = columns.iter().max().map_or(0, |last| last + 1);
    let op = CountNgrams::new(ngram_columns(n, &pool, &columns)?, width, n.required("max_skip_count")?);
    let mut counts = b.apply(op, &[tokens])?;

    let (is_capped, is_weighted) =
        n.choice("mode", &[("TF", (false, false)), ("IDF", (true, true)), ("TFIDF", (false, true))])?;
    if is_capped {
        counts = b.with_scalar(Binary::Min, counts, 1.0)?;
    }
    if let Some(weights) = n.attr::<&[f32]>("weights")?.filter(|_| is_weighted) {
        let (expected, found) = (columns.len(), weights.len());
        check!(expected == found, InvalidModel, "expected {expected} weights, found {found}")?;
        let weights = b.constant(Tensor::build(DType::F32, &[width], |mut by_column| {
            columns.iter().zip(weights).for_each(|(&column, &weight)| by_column.as_mut_slice()[column] = weight);
            Ok(())
        })?);
        counts = b.mul(counts, weights)?;
    }
    Ok(vec![counts])
}
