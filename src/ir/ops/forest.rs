//! Ensembles of decision trees.
//!
//! Every test is reduced to `value <= threshold`, where the value is a feature or its negation. Many walks then take
//! one step each in turn, without a branch, so the processor overlaps their loads and has nothing to mispredict.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::table::Table;
use super::{Binary, Reduction};
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator, Relation};
use crate::tensor::{DType, Dim, Symbol, Tensor, Type, Value};
use crate::{check, error, pool, simd};

/// How many walks advance together, and the most rows that go through one tree before the next. More rows share the
/// cost of fetching a tree's nodes.
const WALKS: usize = 512;
/// The values of a block of rows, which should stay in the second-level cache.
const BLOCK_VALUES: usize = 1 << 15;
/// The walks that are worth handing to another thread.
const WALKS_PER_TASK: usize = 512;

/// What a node asks of its feature.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    Above(f64),
    OneOf(Vec<f64>),
    Unequal(f64),
}

/// Where a branch leads, by position among the forks or among the leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Child {
    Fork(usize),
    Leaf(usize),
}

#[derive(Clone, Debug)]
pub struct Fork {
    pub feature: usize,
    pub test: Test,
    /// A NaN passes the test. Otherwise it compares as usual.
    pub missing_passes: bool,
    pub passed: Child,
    pub failed: Child,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "StoredNode", into = "StoredNode")]
struct Node {
    threshold: f64,
    column: u32,
    /// Where to go if the value is not at most the threshold, and if it is.
    next: [u32; 2],
}

/// A forest may have millions of nodes, so compiled files leave out the names of their fields.
type StoredNode = (f64, u32, [u32; 2]);

impl From<StoredNode> for Node {
    fn from((threshold, column, next): StoredNode) -> Self {
        Self { threshold, column, next }
    }
}

impl From<Node> for StoredNode {
    fn from(node: Node) -> Self {
        (node.threshold, node.column, node.next)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Trees {
    /// The leaves come first, then the forks, then the later steps of tests that take several.
    nodes: Vec<Node>,
    roots: Vec<u32>,
    /// For each value that nodes read: its feature and its sign.
    columns: Vec<(usize, f64)>,
    /// Where each leaf's votes begin, and where the last one's end.
    vote_starts: Vec<usize>,
    votes: Vec<(usize, f64)>,
}

/// One row on its way down one tree.
#[derive(Clone, Copy, Default)]
struct Walk {
    at: u32,
    /// Its position among those that advance together.
    number: u32,
}

impl Trees {
    /// Fills `reached` with the leaf of each row in each of `roots`. `starts` tells where each walk's values are, and
    /// `lists` has room for twice as many walks.
    fn descend(&self, roots: &[u32], values: &[f64], starts: &[usize], lists: &mut [Walk], reached: &mut [u32]) {
        let (leaves, rows) = (self.vote_starts.len() as u32 - 1, reached.len() / roots.len());
        let step = |at: u32, start: usize| {
            let node = &self.nodes[at as usize];
            node.next[usize::from(values[start + node.column as usize] <= node.threshold)]
        };
        reached.chunks_exact_mut(rows).zip(roots).for_each(|(reached, &root)| reached.fill(root));
        // While few walks have ended, all go on, since a leaf leads to itself.
        let mut ended = 0;
        while 4 * ended < reached.len() {
            ended = 0;
            for (at, &start) in reached.iter_mut().zip(starts) {
                *at = step(step(*at, start), start);
                ended += usize::from(*at < leaves);
            }
        }
        let ((mut walks, mut next), mut count) = (lists.split_at_mut(reached.len()), 0);
        for (number, &at) in (0..).zip(if ended < reached.len() { &*reached } else { &[] }) {
            walks[count] = Walk { at, number };
            count += usize::from(at >= leaves);
        }
        while count > 0 {
            for &walk in &walks[..std::mem::take(&mut count)] {
                let at = step(walk.at, starts[walk.number as usize]);
                // The next walk overwrites one that has ended.
                (reached[walk.number as usize], next[count]) = (at, Walk { at, ..walk });
                count += usize::from(at >= leaves);
            }
            std::mem::swap(&mut walks, &mut next);
        }
    }

    /// Merges the weights of each row's leaf into that row's scores.
    fn vote(&self, reached: &[u32], scores: &mut [f64], merge: impl Fn(f64, f64) -> f64) {
        let targets = scores.len() / reached.len();
        for (&leaf, scores) in reached.iter().zip(scores.chunks_exact_mut(targets)) {
            for &(target, weight) in &self.votes[self.vote_starts[leaf as usize]..self.vote_starts[leaf as usize + 1]] {
                scores[target] = merge(scores[target], weight);
            }
        }
    }
}

/// Gives `[rows, targets]` scores for `[rows, features]` of float32 or float64: for each target, a reduction of the
/// weights that the reached leaves have for it, or zero if they have none. A mean divides by the number of trees.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forest {
    trees: Table<Trees>,
    targets: usize,
    reduction: Reduction,
}

/// Fails unless all children exist and every walk ends.
fn check_structure(forks: &[[Child; 2]], leaves: usize, roots: &[Child]) -> Result<()> {
    let mut parents = vec![0usize; forks.len()];
    for (position, &child) in roots.iter().chain(forks.as_flattened()).enumerate() {
        match child {
            Child::Leaf(leaf) if leaf < leaves => {}
            Child::Fork(fork) if fork < forks.len() => parents[fork] += usize::from(position >= roots.len()),
            _ => return Err(error!(InvalidModel, "a tree refers to {child:?}, which does not exist")),
        }
    }
    let mut ready: Vec<usize> = (0..forks.len()).filter(|&fork| parents[fork] == 0).collect();
    while let Some(fork) = ready.pop() {
        for child in forks[fork] {
            if let Child::Fork(child) = child {
                parents[child] -= 1;
                ready.extend((parents[child] == 0).then_some(child));
            }
        }
    }
    check!(parents.iter().all(|&left| left == 0), InvalidModel, "a tree has a cycle")
}

/// Turns forks into nodes.
#[derive(Default)]
struct Compiler {
    trees: Trees,
    known_columns: HashMap<(usize, bool), u32>,
}

impl Compiler {
    /// `feature <= threshold`, or `>=` if `reversed`. A NaN fails.
    fn compare(&mut self, feature: usize, reversed: bool, threshold: f64, passed: u32, failed: u32) -> Node {
        let (sign, columns) = (if reversed { -1.0 } else { 1.0 }, &mut self.trees.columns);
        let column = *self.known_columns.entry((feature, reversed)).or_insert_with(|| {
            columns.push((feature, sign));
            columns.len() as u32 - 1
        });
        Node { threshold: sign * threshold, column, next: [failed, passed] }
    }

    fn push(&mut self, node: Node) -> u32 {
        self.trees.nodes.push(node);
        self.trees.nodes.len() as u32 - 1
    }

    fn fork(&mut self, fork: &Fork, passed: u32, failed: u32) -> Node {
        let feature = fork.feature;
        // The greatest or least value that passes; none does if a strict bound is infinite on the far side.
        let (reversed, last) = match fork.test {
            Test::AtMost(bound) => (false, bound),
            Test::AtLeast(bound) => (true, bound),
            Test::Below(bound) => (false, if bound == f64::NEG_INFINITY { f64::NAN } else { bound.next_down() }),
            Test::Above(bound) => (true, if bound == f64::INFINITY { f64::NAN } else { bound.next_up() }),
            Test::OneOf(ref members) => return self.membership(feature, members, passed, failed, fork.missing_passes),
            Test::Unequal(value) => return self.membership(feature, &[value], failed, passed, false),
        };
        if !fork.missing_passes {
            return self.compare(feature, reversed, last, passed, failed);
        }
        // The opposite test, which a NaN fails, with its branches exchanged.
        match if reversed { last.next_down() } else { last.next_up() } {
            _ if last.is_nan() => self.compare(feature, false, f64::INFINITY, failed, passed),
            first_failing if first_failing == last => self.compare(feature, false, f64::NAN, failed, passed),
            first_failing => self.compare(feature, !reversed, first_failing, failed, passed),
        }
    }

    fn membership(
        &mut self,
        feature: usize,
        members: &[f64],
        inside: u32,
        outside: u32,
        missing_is_inside: bool,
    ) -> Node {
        let mut members: Vec<f64> = members.iter().copied().filter(|member| !member.is_nan()).collect();
        members.sort_by(f64::total_cmp);
        let search = self.search(feature, &members, inside, outside);
        self.compare(feature, false, f64::INFINITY, search, if missing_is_inside { inside } else { outside })
    }

    /// A binary search for the feature among sorted `members`.
    fn search(&mut self, feature: usize, members: &[f64], inside: u32, outside: u32) -> u32 {
        if members.is_empty() {
            return outside;
        }
        let (middle, below) = (members.len() / 2, self.search(feature, &members[..members.len() / 2], inside, outside));
        let above = self.search(feature, &members[middle + 1..], inside, outside);
        let reaches = self.compare(feature, true, members[middle], inside, below);
        let reaches = self.push(reaches);
        let node = self.compare(feature, false, members[middle], reaches, above);
        self.push(node)
    }
}

impl Forest {
    /// Each of `leaves` lists its targets and their weights.
    pub fn new(
        forks: &[Fork],
        leaves: &[Vec<(usize, f64)>],
        roots: &[Child],
        targets: usize,
        reduction: Reduction,
    ) -> Result<Self> {
        check_structure(&forks.iter().map(|fork| [fork.passed, fork.failed]).collect::<Vec<_>>(), leaves.len(), roots)?;
        let mut compiler = Compiler::default();
        for (index, votes) in (0..).zip(leaves) {
            let stray = votes.iter().map(|vote| vote.0).find(|&target| target >= targets);
            stray.map_or(Ok(()), |found| {
                Err(error!(InvalidModel, "expected a target below {targets}, found {found}"))
            })?;
            compiler.push(Node { threshold: 0.0, column: 0, next: [index; 2] });
            compiler.trees.vote_starts.push(compiler.trees.votes.len());
            compiler
                .trees
                .votes
                .extend(votes.iter().filter(|vote| vote.1 != 0.0 || reduction.combiner() != Binary::Add));
        }
        compiler.trees.vote_starts.push(compiler.trees.votes.len());
        let place = |child| match child {
            Child::Leaf(leaf) => leaf as u32,
            Child::Fork(fork) => (leaves.len() + fork) as u32,
        };
        compiler.trees.nodes.resize(leaves.len() + forks.len(), Node { threshold: 0.0, column: 0, next: [0; 2] });
        for (index, fork) in forks.iter().enumerate() {
            compiler.trees.nodes[leaves.len() + index] = compiler.fork(fork, place(fork.passed), place(fork.failed));
        }
        check!(u32::try_from(compiler.trees.nodes.len()).is_ok(), UnsupportedShape, "the trees have too many nodes")?;
        compiler.trees.roots = roots.iter().copied().map(place).collect();
        Ok(Self { trees: compiler.trees.into(), targets, reduction })
    }

    /// Scores one block. `values` has each row's columns, `stride` apart.
    fn score(&self, values: &[f64], stride: usize, scores: &mut [f64]) {
        let (trees, rows) = (&*self.trees, scores.len() / self.targets);
        let is_sum = matches!(self.reduction, Reduction::Sum | Reduction::Mean);
        scores.fill(if is_sum { 0.0 } else { f64::NAN });
        let together = (WALKS / rows).min(trees.roots.len()).max(1);
        let (mut lists, mut reached) = (vec![Walk::default(); 2 * together * rows], vec![0; together * rows]);
        let starts = Vec::from_iter((0..together).flat_map(|_| (0..rows).map(|row| row * stride)));
        for roots in trees.roots.chunks(together) {
            let reached = &mut reached[..roots.len() * rows];
            trees.descend(roots, values, &starts, &mut lists, reached);
            for reached in reached.chunks_exact(rows) {
                match self.reduction {
                    Reduction::Sum | Reduction::Mean => trees.vote(reached, scores, |score, weight| score + weight),
                    Reduction::Max => trees.vote(reached, scores, f64::max),
                    _ => trees.vote(reached, scores, f64::min),
                }
            }
        }
        match self.reduction {
            Reduction::Sum => {}
            Reduction::Mean => scores.iter_mut().for_each(|score| *score /= trees.roots.len().max(1) as f64),
            _ => scores.iter_mut().filter(|score| score.is_nan()).for_each(|score| *score = 0.0),
        }
    }

    /// `feature` reads an element of the input by its flat index.
    fn score_all<T: Send>(
        &self,
        width: usize,
        feature: &(impl Fn(usize) -> f64 + Sync),
        out: &mut [T],
        round: fn(f64) -> T,
    ) {
        let (columns, stride) = (&self.trees.columns, self.trees.columns.len().max(1));
        let most_rows = (BLOCK_VALUES / stride.max(self.targets)).clamp(8, WALKS);
        // Short tasks even out the threads, but each fetches the nodes again unless they stay in the cache.
        let stays_cached = size_of_val(&self.trees.nodes[..]) <= simd::caches().l2;
        let share = if stays_cached { 1 } else { (out.len() / self.targets.max(1) / pool::threads()).min(most_rows) };
        let grain = WALKS_PER_TASK.div_ceil(self.trees.roots.len().max(1)).max(share);
        pool::for_each_rows(out, self.targets, grain, |rows, out| {
            let block_rows = rows.len().div_ceil(rows.len().div_ceil(most_rows));
            let (mut values, mut scores) = (vec![0.0; block_rows * stride], vec![0.0; block_rows * self.targets]);
            for (first, out) in rows.clone().step_by(block_rows).zip(out.chunks_mut(scores.len())) {
                for (row, values) in (first..rows.end).zip(values.chunks_mut(stride)) {
                    values
                        .iter_mut()
                        .zip(columns)
                        .for_each(|(value, (at, sign))| *value = sign * feature(row * width + at));
                }
                self.score(&values, stride, &mut scores[..out.len()]);
                out.iter_mut().zip(&scores).for_each(|(out, &score)| *out = round(score));
            }
        });
    }
}

impl Operator for Forest {
    fn check_stored(&self, _: &mut Inference<'_>) -> Result<()> {
        let Trees { nodes, roots, columns, vote_starts, votes } = &*self.trees;
        let leaves = vote_starts.len().wrapping_sub(1);
        let is_leaf = |(node, at): (&Node, u32)| node.next == [at; 2] && node.column == 0;
        let is_whole = nodes.get(..leaves).is_some_and(|leaves| leaves.iter().zip(0..).all(is_leaf))
            && nodes[leaves..].iter().all(|node| (node.column as usize) < columns.len())
            && columns.iter().all(|&(feature, _)| feature < Symbol::MAX_SIZE as usize)
            && (vote_starts.is_sorted() && vote_starts[leaves] <= votes.len())
            && votes.iter().all(|&(target, _)| target < self.targets);
        check!(is_whole, InvalidModel, "a tree refers to what does not exist")?;
        let child = |at: u32| (at as usize).checked_sub(leaves).map_or(Child::Leaf(at as usize), Child::Fork);
        let forks: Vec<_> = nodes[leaves..].iter().map(|node| node.next.map(child)).collect();
        check_structure(&forks, leaves, &roots.iter().copied().map(child).collect::<Vec<_>>())
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        const MAX_TARGETS: usize = 1 << 20;
        let x = cx.float(0)?;
        let fits = x.rank() == 2 && matches!(x.dtype, DType::F32 | DType::F64);
        check!(fits, InvalidModel, "expected a matrix of float32 or float64, found {x}")?;
        check!(
            self.targets <= MAX_TARGETS,
            UnsupportedShape,
            "expected at most {MAX_TARGETS} targets, found {}",
            self.targets
        )?;
        let needed = self.trees.columns.iter().map(|column| Dim::from(column.0) + 1).max_by_key(Dim::as_fixed);
        cx.require("the number of features", &x.dims[1], Relation::AtLeast, &needed.unwrap_or(Dim::ZERO))?;
        cx.one(x.dtype, vec![x.dims[0].clone(), self.targets.into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (x, width) = (cx.tensor(0)?.view()?, cx.tensor(0)?.shape()[1]);
        let scores = Tensor::build(x.dtype(), &cx.output_shape(0)?, |mut out| {
            if x.dtype() == DType::F32 {
                let x = x.as_slice::<f32>();
                self.score_all(width, &|at| x[at].into(), out.as_mut_slice(), |score| score as f32);
            } else {
                let x = x.as_slice::<f64>();
                self.score_all(width, &|at| x[at], out.as_mut_slice(), |score| score);
            }
            Ok(())
        })?;
        Ok(vec![scores.into()])
    }

    fn work(&self, inputs: &[&Type], _: &[&Type]) -> Dim {
        // A walk takes about as long as this many vectorized operations.
        const WORK_PER_WALK: usize = 500;
        &inputs[0].dims()[0] * self.trees.roots.len() * WORK_PER_WALK
    }
}
