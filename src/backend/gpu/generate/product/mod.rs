//! Matrix products and convolutions, which are one computation: for each of a batch, `C[M, N] = A[M, K] B[K, N]`.
//! A convolution's batch is its groups, its rows are pixels, and its depth runs over taps and then channels.

mod blocks;
mod library;

use super::movement::copy_view;
use super::source::Source;
use super::tiles::{Extent, Tile};
use super::window::define_window;
use super::{Buffer, Kernel, LONGEST_RUN, Recipe, Site, may_be_long, may_round};
use crate::backend::gpu::driver::{KernelLanguage, MathMode};
use crate::ir::View;
use crate::ir::ops::{
    CodeBlocks, Epilogue, FusedStep, MatMul, MatMulBlocks, Product, ProductForm, WeightFormat, Window,
};
use crate::plan::nominal;
use crate::tensor::{Bindings, DType, Dim};

/// A group with fewer filters would leave most of any tile empty.
const MIN_TILED_FILTERS: usize = 8;
/// A split of the depth takes at least this many rounds of a tile.
const MIN_SPLIT_STEPS: usize = 2;

enum Form<'a> {
    /// Where each matrix of the batch starts in A and in B.
    Matrices {
        a: View,
        b: View,
    },
    Windows {
        window: &'a Window,
        transposed: bool,
        channels: Dim,
    },
}

struct Contraction<'a> {
    site: &'a Site<'a>,
    form: Form<'a>,
    /// The batch, M, N and K.
    extent: [Dim; 4],
    /// The second input as `[..., K, N]`; for a convolution as `[K, groups * N]`.
    b: View,
    /// Set if B is made of codes, which stay as the model has them.
    blocks: Option<CodeBlocks>,
    op: &'a Product,
}

pub(super) fn product(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let of_blocks = |&MatMulBlocks { blocks }| {
        Product::new(
            ProductForm::MatMul(MatMul { transpose_b: true }),
            WeightFormat::Blocks(blocks),
            Epilogue::default(),
        )
    };
    let op = Product::of(&*site.node.op).or_else(|| site.op().map(of_blocks)).filter(|op| op.prologue.is_none())?;
    let blocks = match op.format {
        WeightFormat::Plain | WeightFormat::Half => None,
        WeightFormat::Blocks(blocks) if site.dtype(0) != DType::F64 => Some(blocks),
        _ => return None,
    };
    match op.form {
        ProductForm::MatMul(form) => matmul(site, form, blocks, &op),
        _ => convolution(site, &op),
    }
}

fn matmul(site: &Site<'_>, matmul: MatMul, blocks: Option<CodeBlocks>, op: &Product) -> Option<Vec<Recipe>> {
    let (a_dims, b_dims) = (site.dims(0), site.dims(1));
    let (batch, [rows, columns]) = site.output_dims().split_last_chunk()?;
    let (depth, mut order) = (a_dims.last()?, Vec::from_iter(0..b_dims.len()));
    if matmul.transpose_b {
        order.swap(b_dims.len() - 2, b_dims.len() - 1);
    }
    // With one B for all, the batch is only more rows.
    let shares_b = b_dims[..b_dims.len() - 2].iter().all(Dim::is_one);
    let (batch, rows) = if shares_b { (&[][..], batch.iter().product::<Dim>() * rows) } else { (batch, rows.clone()) };
    let starts = |dims: &[Dim]| {
        let leading = Vec::from_iter(0..if shares_b { 0 } else { dims.len() - 2 });
        View::dense(dims).transposed(&leading).broadcast(batch)
    };
    let form = Form::Matrices { a: starts(a_dims), b: starts(b_dims) };
    let extent = [batch.iter().product(), rows, columns.clone(), depth.clone()];
    Contraction { site, form, extent, b: View::dense(b_dims).transposed(&order), blocks, op }.recipes()
}

fn convolution(site: &Site<'_>, op: &Product) -> Option<Vec<Recipe>> {
    let ((window, groups), transposed) = (op.form.window()?, matches!(op.form, ProductForm::ConvTranspose(_)));
    let (weights, (filters, pixels)) = (site.dims(1), site.output_dims().split_last()?);
    let grouped = [groups.into(), weights[0].floor_div(groups), weights[1].clone(), window.taps().into()];
    let b = View::dense(&grouped).transposed(if transposed { &[3, 1, 0, 2] } else { &[3, 2, 0, 1] });
    let channels = b.dims[1].clone();
    let extent = [groups.into(), pixels.iter().product(), filters.floor_div(groups), &channels * window.taps()];
    Contraction { site, form: Form::Windows { window, transposed, channels }, extent, b, blocks: None, op }.recipes()
}

fn precision(site: &Site<'_>) -> MathMode {
    if may_round(site.graph, site.node) { site.target.precision } else { MathMode::Float32 }
}

/// Lets the product kernel use the tensor cores, if the user allows their rounding.
fn offer_tensor_cores(site: &Site<'_>, source: &mut Source<'_>) -> bool {
    let (shape, operand) = match (site.target.device.dialect, precision(site)) {
        (KernelLanguage::OpenCl, _) | (_, MathMode::Float32) => return false,
        (_, MathMode::Tf32) => ("m16n8k8", "tf32"),
        (_, MathMode::Float16) => ("m16n8k16", "f16"),
        (_, MathMode::BFloat16) => ("m16n8k16", "bf16"),
    };
    source.define("MMA_SHAPE", format!("{shape:?}"));
    source.define("MMA_TYPE", format!("{operand:?}"));
    source.define_flag("MMA_IS_TF32", site.target.precision == MathMode::Tf32);
    source.include(include_str!("../c/tensor_cores.h"));
    true
}

impl Contraction<'_> {
    /// The direct kernel takes whatever the others do, so it alone answers a query.
    fn recipes(&self) -> Option<Vec<Recipe>> {
        let faster = if self.site.is_query { None } else { self.faster_recipes() };
        faster.or_else(|| Some(vec![self.direct()?]))
    }

    fn faster_recipes(&self) -> Option<Vec<Recipe>> {
        let (site, [batch, _, columns, _]) = (self.site, &self.extent);
        let is_narrow =
            matches!(self.form, Form::Windows { .. }) && !batch.is_one() && nominal(columns) < MIN_TILED_FILTERS;
        let (tiles, units) = (Tile::all_for(&site.target.device), site.target.device.compute_units);
        if site.dtype(0) != DType::F32 || is_narrow || self.would_spread_nan() {
            return None;
        }
        let by_columns = self.blocks.map(|blocks| self.by_columns(blocks));
        if tiles.is_empty() {
            return Some(vec![by_columns??]);
        }
        if site.target.deterministic {
            // The second largest tile suits most sizes. Unsplit, it adds in one order whatever the number of rows.
            return Some(vec![self.tiled(*tiles.get(1).unwrap_or(&tiles[0]), 0).filter(Recipe::is_tractable)?]);
        }
        let tiled = tiles.into_iter().flat_map(|tile| [0, units, 2 * units].map(|groups| self.tiled(tile, groups)));
        tiled
            .chain(by_columns)
            .chain(self.by_library().map(Some))
            .map(|recipe| recipe.filter(Recipe::is_tractable))
            .collect()
    }

    /// Tiles multiply by 0 the taps of a transposed convolution that meet no pixel, which only finite weights bear.
    fn would_spread_nan(&self) -> bool {
        let is_transposed = matches!(self.form, Form::Windows { transposed: true, .. });
        let weights = self.site.graph.as_constant(self.site.node.inputs[1]).filter(|_| is_transposed);
        weights.and_then(|weights| weights.floats().ok()).is_some_and(|all| !all.iter().all(|x| x.is_finite()))
    }

    /// The second input laid out as `view` shows it: packed once if it is constant, else copied by a first stage.
    fn arranged(&self, recipe: &mut Recipe, view: &View) -> Buffer {
        if view.is_contiguous() {
            return Buffer::Input(1);
        }
        if self.site.graph.is_weight(self.site.node.inputs[1]) {
            return Buffer::Packed(1, view.clone());
        }
        let copy = recipe.add_scratch(view.dims.iter().product::<Dim>() * self.site.stored(1).size());
        recipe.add(copy_view(self.site, 1, view, copy.clone()));
        copy
    }

    /// Defines `B_AT(batch, k, column)`, and how `c/product.c` reads four of them.
    fn define_b(&self, recipe: &mut Recipe, source: &mut Source<'_>) -> Option<()> {
        source.define_flag("B_ALONG_K", self.blocks.is_some());
        if let Some(blocks) = self.blocks {
            return self.define_codes(source, blocks);
        }
        source.define("B_AT(batch, k, column)", "B(B_START(batch) + (k) * PITCH + (column))");
        source.loads_by_four("B", self.site.stored(1), self.arranged(recipe, &self.b)).map(drop)
    }

    /// The length of a row of B and of C.
    fn pitch(&self) -> Dim {
        self.site.output_dims().last().map_or(Dim::ONE, |len| len.at_least(1))
    }

    /// A kernel that has `FINISH(sum, at, channel)`, which applies the epilogue to a variable.
    fn finisher(&self) -> Option<Source<'_>> {
        let (mut source, mut finish) = (Source::new(self.site), String::new());
        let scalar = source.scalar(self.site.output_dtype())?;
        for (step, input) in self.op.epilogue.with_inputs(self.op.first_step_input()) {
            let name = format!("STEP{}", input.unwrap_or(0));
            input.map_or(Some(()), |input| source.input(&name, input).map(drop))?;
            finish += &match step {
                FusedStep::Scale => format!("sum *= {name}(channel); "),
                FusedStep::Shift => format!("sum += {name}(channel); "),
                FusedStep::Add => format!("sum += {name}(at); "),
                FusedStep::Activate(function) => format!("sum = {}; ", scalar.unary(function, "sum")),
                _ => return None,
            };
        }
        source.define("FINISH(sum, at, channel)", format!("{{ {finish} }}"));
        source.define_size("PITCH", &self.pitch());
        Some(source)
    }

    /// A finisher that also knows the sizes and where the elements of A, B and C are.
    fn multiplier(&self) -> Option<Source<'_>> {
        let mut source = self.finisher()?;
        ["M", "N", "K"].iter().zip(&self.extent[1..]).for_each(|(name, size)| source.define_size(name, size));
        let (find_a, b_start, c_start, first_channel) = match &self.form {
            Form::Matrices { a, b } => {
                let find = format!("{{ at = {} + row * K + k; inside = 1; }}", source.offset("batch", a));
                (find, source.offset("batch", b), "(batch * M * N)", "0")
            }
            Form::Windows { window, transposed, channels } => {
                define_window(self.site, &mut source, window, *transposed, "");
                let (own, all) = (source.size(&channels.at_least(1)), source.size(&(channels * &self.extent[0])));
                let find = format!(
                    "{{ FIND_PIXEL(row, k / {own}, at, inside) at = at * {all} + batch * {own} + k % {own}; }}"
                );
                (find, "(batch * N)".to_owned(), "(batch * N)", "(batch * N)")
            }
        };
        source.define("LONGEST_RUN", LONGEST_RUN);
        source.define("FIND_A(batch, row, k, at, inside)", find_a);
        source.define("B_START(batch)", b_start);
        source.define("C_START(batch)", c_start);
        source.define("FIRST_CHANNEL(batch)", first_channel);
        Some(source)
    }

    /// One thread for each result, for any type.
    fn direct(&self) -> Option<Recipe> {
        let (mut recipe, mut source) =
            (Recipe { variant: "direct".to_owned(), ..Recipe::default() }, self.multiplier()?);
        self.define_b(&mut recipe, &mut source)?;
        let sum = source.input("A", 0).and(source.output())?.wrapping();
        let [batch, rows, columns, _] = self.extent.clone();
        let (dims, axes) = match self.form {
            Form::Matrices { .. } => ([batch, rows, columns], [0, 1, 2]),
            Form::Windows { .. } => ([rows, batch, columns], [1, 0, 2]),
        };
        let [batch, row, column] = axes.map(|axis| source.coordinate("i", &dims, axis));
        source.define_flag("IS_LONG", self.site.dtype(0).is_float() && may_be_long(&self.extent[3]));
        let body = format!(
            "const int batch = {batch}, row = {row}, column = {column};
            {sum} sum = 0, carried = 0;
            for (int k = 0; k < K; k++) {{
                int at, inside;
                FIND_A(batch, row, k, at, inside)
                if (inside) sum += ({sum})A(at) * ({sum})B_AT(batch, k, column);
                if (IS_LONG && (k + 1) % LONGEST_RUN == 0) CARRY({sum}, carried, sum)
            }}
            if (IS_LONG) sum += carried;
            FINISH(sum, i, i % PITCH)
            SET_Y(i, sum);"
        );
        recipe.add(source.for_each(&self.site.output_count(), &body));
        Some(recipe)
    }

    /// Splits the depth as far as it takes to make about `wanted_groups`.
    fn tiled(&self, tile: Tile, wanted_groups: usize) -> Option<Recipe> {
        let [batch, rows, columns, depth] = &self.extent;
        let (tiles, steps) =
            (batch * rows.ceil_div(tile.rows) * columns.ceil_div(tile.columns), depth.ceil_div(tile.depth));
        let wanted =
            Dim::from(wanted_groups).floor_div(tiles.at_least(1)).at_most(steps.floor_div(MIN_SPLIT_STEPS)).at_least(1);
        let split_steps = steps.ceil_div(&wanted).at_least(1);
        let splits = if wanted.is_one() { Dim::ONE } else { steps.ceil_div(&split_steps).at_least(1) };
        let (count, is_split) = (self.site.output_count(), (&splits - 1).at_most(1));

        let variant = format!("{}x{}x{}/{} to {wanted_groups}", tile.rows, tile.columns, tile.depth, tile.slices);
        let (mut recipe, mut source) = (Recipe { variant, ..Recipe::default() }, self.multiplier()?);
        let partial = recipe.add_scratch(&is_split * &splits * &count * 4);
        self.define_b(&mut recipe, &mut source)?;
        let result = source.loads_by_four("A", self.site.stored(0), Buffer::Input(0)).and(source.output())?;
        let write = match result.half_name() {
            Some(half) => format!("WRITE4_HALVES(y + (at), from, to_{half})"),
            None => "WRITE4(y + (at), from)".to_owned(),
        };
        source.define("WRITE4_Y(at, from)", write);
        source.writes("partial", "float", partial.clone());
        let contiguous_run = if let Form::Windows { channels, .. } = &self.form { channels } else { depth };
        source.define_flag("WIDE_A", contiguous_run.exact_div(&4.into()).is_some());
        source.define_flag("WIDE_B", columns.exact_div(&4.into()).is_some());
        // With symbolic sizes these are arguments whatever `wanted_groups` is, so that a tile is compiled once.
        let is_fixed = self.extent.iter().all(|size| size.as_fixed().is_some());
        for (name, size) in [("SPLITS", &splits), ("SPLIT_DEPTH", &(&split_steps * tile.depth))] {
            let text = if is_fixed { source.size(size) } else { format!("(int){}", source.wide_size(size)) };
            source.define(name, text);
        }
        source.define_size("COUNT", &count);
        let names = ["TILE_M", "TILE_N", "TILE_K", "OWN_M", "OWN_N", "SLICES", "LOCAL_FLOATS"];
        let values = [tile.rows, tile.columns, tile.depth, tile.own.0, tile.own.1, tile.slices, tile.local_floats()];
        names.iter().zip(values).for_each(|(name, value)| source.define(name, value));
        let rounds_operands = offer_tensor_cores(self.site, &mut source);
        let split_depth = if is_fixed { split_steps * tile.depth } else { depth.clone() };
        source.define_flag("IS_LONG", !rounds_operands && may_be_long(&split_depth.ceil_div(tile.slices)));
        let tile = if rounds_operands { tile.on_tensor_cores() } else { tile };
        recipe.add(source.finish(tiles * &splits, tile.threads(), include_str!("../c/product.c")));
        if !splits.is_one() {
            recipe.add(self.finish_sums(partial, &splits, &(is_split * count))?);
        }
        let (extent, units) = (self.extent_per_run(), self.site.target.device.compute_units);
        recipe.cost =
            Some(Box::new(move |bindings| Some(tile.cost(extent(bindings)?, bindings.size(&splits).ok()?, units))));
        Some(recipe)
    }

    /// Adds up `splits` tensors of `count` sums and applies the epilogue.
    fn finish_sums(&self, partial: Buffer, splits: &Dim, count: &Dim) -> Option<Kernel> {
        let mut source = self.finisher()?;
        source.loads("PARTIAL", DType::F32, partial).and(source.output())?;
        let (splits, stride) = (source.size(splits), source.size(count));
        let body = format!(
            "float sum = 0.0f;
            #pragma unroll 8
            for (int split = 0; split < {splits}; split++) sum += PARTIAL(split * {stride} + i);
            FINISH(sum, i, i % PITCH)
            SET_Y(i, sum);"
        );
        Some(source.for_each(count, &body))
    }

    fn extent_per_run(&self) -> impl Fn(&Bindings) -> Option<Extent> + Send + Sync + use<> {
        let extent = self.extent.clone();
        move |bindings| {
            let [batch, rows, columns, depth] = extent.each_ref().map(|size| bindings.size(size).ok());
            Some(Extent { batch: batch?, rows: rows?, columns: columns?, depth: depth? })
        }
    }
}
