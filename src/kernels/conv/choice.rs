//! What each algorithm costs, and how weights are packed for it.

use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::narrow::Slabs;
use super::winograd::{Guard, Reliance, Tiling};
use super::{Convolution, Direct, Filters, Narrow, PackedFilters, Tapwise, Winograd, tapwise};
use crate::check;
use crate::error::Result;
use crate::kernels::Order;
use crate::kernels::gemm::{self, Usage};
use crate::kernels::window::WindowAxis;
use crate::limits::memory;
use crate::machine::{self, Algorithms, Cycles, Machine, OutputSize};
use crate::tensor::Tensor;

/// What starting a product costs.
const PRODUCT_CYCLES: Cycles = 300.0;
/// With more taps than this, their products would be too small.
const MAX_SEPARATE_TAPS: usize = 64;
/// The other algorithms are more accurate and smaller, so Winograd's must cost less than this share of theirs.
const WINOGRAD_MARGIN: f32 = 0.9;

/// An algorithm that is to be used whatever it costs, as far as accuracy allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    Direct,
    Winograd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Direct,
    Narrow,
    Tapwise,
    /// With the index of its tiling.
    Winograd(usize),
}

/// The ways to convolve with some float32 weights.
pub struct FloatAlgorithms {
    machine: Machine,
    filters: Filters,
    pin: Option<Pin>,
    order: Order,
    tilings: Vec<Tiling>,
    /// The weights as the model has them, until they are detached.
    weights: Option<Tensor>,
    /// The same in plain panels, from which all other forms are made.
    plain: OnceCell<Arc<Direct>>,
    reliance: OnceCell<Option<Vec<Reliance>>>,
}

impl FloatAlgorithms {
    pub fn new(filters: Filters, weights: &Tensor, pin: Option<Pin>, order: Order) -> Result<Self> {
        let is_free = order == Order::Fastest;
        let tilings = if is_free && pin != Some(Pin::Direct) { Tiling::all(&filters) } else { Vec::new() };
        let is_met = !is_free || pin != Some(Pin::Winograd) || !tilings.is_empty();
        check!(is_met, InvalidOption, "no Winograd algorithm fits this convolution")?;
        let (weights, plain, reliance) = (Some(weights.clone()), OnceCell::new(), OnceCell::new());
        Ok(Self { machine: Machine::current(), filters, pin, order, tilings, weights, plain, reliance })
    }

    /// Packs weights that are used in one call, for the algorithm that is fastest together with its packing.
    pub fn for_one_call(filters: Filters, bytes: &[u8], size: OutputSize, order: Order) -> Result<Convolution> {
        /// With less work than this, choosing would cost much of what it could gain.
        const LEAST_CYCLES: Cycles = 300e3;
        let (weights, pixels) = (bytes.len() / size_of::<f32>(), size.into_iter().fold(1, usize::saturating_mul));
        let direct = |plain| Convolution(filters, PackedFilters::Direct(plain));
        if order == Order::Fixed || machine::multiplying(weights.saturating_mul(pixels)) < LEAST_CYCLES {
            return Direct::new(&filters, bytes, Usage::once(order)).map(direct);
        }
        let (machine, tilings) = (Machine::current(), Tiling::all(&filters));
        let (plain, reliance) = (OnceCell::new(), OnceCell::new());
        let own = Self { machine, filters, pin: None, order, tilings, weights: None, plain, reliance };
        let with_packing =
            |(cost, choice): (Cycles, Choice)| (cost + weights as f32 * own.packing_cost(choice), choice);
        // Any other algorithm holds its own form of the filters beside the plain one.
        let fits = |&(_, choice): &(Cycles, Choice)| match choice {
            Choice::Direct => true,
            Choice::Winograd(index) => {
                memory::can_spare(bytes.len() * (2 + own.tilings[index].growth(&filters) as usize))
            }
            Choice::Narrow | Choice::Tapwise => memory::can_spare(bytes.len() * (1 + machine.level.lanes())),
        };
        let best = own.costs(size).into_iter().filter(fits).map(with_packing).min_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((_, choice)) = best.filter(|best| best.1 != Choice::Direct) {
            own.plain.get_or_try_init(|| Direct::new(&filters, bytes, Usage::once(Order::Fixed)).map(Arc::new))?;
            if let Some(packed) = own.pack(choice, None)? {
                return Ok(packed);
            }
        }
        Direct::new(&filters, bytes, Usage::once(order)).map(direct)
    }

    /// The time for each weight that a choice takes beyond the plain packing.
    fn packing_cost(&self, choice: Choice) -> Cycles {
        let Machine { threads, level, .. } = self.machine;
        let per_vector = |cycles: Cycles| cycles / (level.lanes() * threads) as f32;
        match choice {
            Choice::Direct => 0.0,
            Choice::Narrow => 4.0,
            Choice::Tapwise => f32::INFINITY,
            // The guard's survey, and then the filters at each point.
            Choice::Winograd(index) => per_vector(30.0 + 20.0 * self.tilings[index].growth(&self.filters)),
        }
    }

    fn plain(&self) -> Result<&Arc<Direct>> {
        let bytes = self.weights.as_ref().map_or(&[][..], Tensor::bytes);
        self.plain.get_or_try_init(|| Direct::new(&self.filters, bytes, Direct::PLAIN).map(Arc::new))
    }

    fn direct_cost(&self, pixels: usize) -> Cycles {
        let (Filters { inputs, outputs, groups, kernel, strides, dilations, .. }, machine) =
            (self.filters, self.machine);
        let (taps, depth) = (self.filters.taps(), inputs / groups * self.filters.taps());
        let runs = if groups == 1 && dilations[2] == 1 { taps / kernel[2] } else { taps };
        let gathering = (groups * runs) as f32 * (5.0 + 2.0 * machine.vectors(depth / runs));
        let is_pointwise = taps == 1 && strides == [1; 3];
        products_cost(&machine, groups, pixels, (depth, outputs / groups), if is_pointwise { 0.0 } else { gathering })
    }

    fn narrow_cost(&self, pixels: usize, slabs: Slabs) -> Cycles {
        let (Self { filters, machine, .. }, lanes) = (self, self.machine.level.lanes());
        let (depth, across) = (filters.inputs / filters.groups * filters.taps(), machine.vectors(slabs.outputs));
        // A tile of one vector waits for its loads, or for its permutations.
        let step = (across * 0.5).max(if slabs.groups > 1 { 0.8 } else { 0.65 });
        let read = filters.strides[1] * filters.strides[2];
        let copies = if slabs.count == 1 {
            machine.vectors(read * slabs.inputs)
        } else {
            read as f32 * machine.vectors(slabs.inputs)
        };
        let weight_bytes = (slabs.count * depth * lanes * size_of::<f32>()) as f32 * across;
        // Tiles read all weights of their strip, and nothing fetches them ahead.
        let is_cached = depth * slabs.outputs * size_of::<f32>() <= machine.caches.l1;
        let slab = (depth as f32 * step * if is_cached { 1.0 } else { 1.2 }) + 2.0 * across + 4.0 * copies;
        machine.overlapping(pixels.max(8) as f32 * slabs.count as f32 * slab, weight_bytes) + weight_bytes / 32.0
    }

    fn tapwise_cost(&self, size: OutputSize, pixels: usize) -> Cycles {
        /// For handing a product and its sum to the threads.
        const TAP_CYCLES: Cycles = 6000.0;
        /// With more of the taps on the input than this, the sums cost what the products save.
        const MOST_COVERAGE: f32 = 0.75;
        let (Filters { inputs, outputs, kernel, strides, dilations, pads, .. }, machine) = (self.filters, self.machine);
        let axes = [0, 1, 2].map(|axis| {
            let (output, stride, [pad_before, pad_after]) = (size[axis + 1].max(1), strides[axis], pads[axis]);
            let padded = (output - 1).saturating_mul(stride).saturating_add(self.filters.span(axis));
            let input = padded.saturating_sub(pad_before).saturating_sub(pad_after).max(1);
            let (kernel, dilation, pad_before) = (kernel[axis], dilations[axis], pad_before as isize);
            WindowAxis { input, output, kernel, stride, dilation, pad_before, pad_after }
        });
        let rows =
            || tapwise::coverage(&axes).map(|tap| tap.iter().fold(size[0], |n, axis| n.saturating_mul(axis.1.len())));
        if rows().map(|rows| rows as f32).sum::<f32>() > MOST_COVERAGE * pixels as f32 * self.filters.taps() as f32 {
            return f32::INFINITY;
        }
        let moving = 5.0 + 2.0 * machine.vectors(inputs) + 4.0 * machine.vectors(outputs);
        let tap = |rows| TAP_CYCLES + products_cost(&machine, 1, rows, (inputs, outputs), moving);
        rows().filter(|&rows| rows > 0).map(tap).sum::<f32>()
            + machine.overlapping(pixels as f32 * 4.0 * machine.vectors(outputs), 0.0)
    }
}

impl Algorithms for FloatAlgorithms {
    type Choice = Choice;
    type Packed = Convolution;

    fn costs(&self, size: OutputSize) -> Vec<(Cycles, Choice)> {
        let (Filters { inputs, outputs, groups, .. }, slabs) = (self.filters, Slabs::of(&self.filters));
        if self.order == Order::Fixed {
            let is_narrow = slabs.is_some() && outputs / groups < self.machine.level.lanes();
            return vec![(0.0, if is_narrow { Choice::Narrow } else { Choice::Direct })];
        }
        let pixels = size.into_iter().fold(1, usize::saturating_mul);
        let mut costs = vec![(self.direct_cost(pixels), Choice::Direct)];
        costs.extend(slabs.map(|slabs| (self.narrow_cost(pixels, slabs), Choice::Narrow)));
        if groups == 1 && inputs > 0 && outputs > 0 && (2..=MAX_SEPARATE_TAPS).contains(&self.filters.taps()) {
            costs.push((self.tapwise_cost(size, pixels), Choice::Tapwise));
        }
        let factor = if self.pin == Some(Pin::Winograd) { f32::EPSILON } else { 1.0 / WINOGRAD_MARGIN };
        let tilings = self.tilings.iter().map(|tiling| factor * tiling.cost(&self.machine, &self.filters, size));
        costs.extend(tilings.zip((0..).map(Choice::Winograd)));
        costs
    }

    fn pack(&self, choice: Choice, size: Option<OutputSize>) -> Result<Option<Convolution>> {
        let (filters, usage) =
            (&self.filters, Usage::often(size.map(|size| size.into_iter().fold(1, usize::saturating_mul)), self.order));
        let algorithm = match (choice, &self.weights) {
            (Choice::Direct, Some(weights)) => PackedFilters::Direct(Direct::new(filters, weights.bytes(), usage)?),
            (Choice::Direct, None) => PackedFilters::Direct(self.plain()?.repacked(usage)?),
            (Choice::Narrow, _) => PackedFilters::Narrow(Narrow::new(self.plain()?)?),
            (Choice::Tapwise, _) => PackedFilters::Tapwise(Tapwise::new(self.plain()?, usage)?),
            (Choice::Winograd(index), _) => {
                // Smaller tiles save less but round less, so they can serve filters that larger ones cannot.
                let (tiling, plain) = (&self.tilings[index], self.plain()?);
                let reliance = self.reliance.get_or_try_init(|| Reliance::of(plain))?.clone();
                let guard = reliance.map(|reliance| Guard::new(filters, tiling, reliance));
                let Some(guard) = guard.filter(Guard::passes_even_input) else { return Ok(None) };
                PackedFilters::Winograd(Winograd::new(plain, tiling.clone(), guard, size)?.into())
            }
        };
        Ok(Some(Convolution(*filters, algorithm)))
    }

    fn detach(&mut self) -> Result<()> {
        self.plain()?;
        self.weights = None;
        Ok(())
    }
}

/// The time for `count` products with the same rows, when each row also takes `overhead`.
pub(super) fn products_cost(
    machine: &Machine,
    count: usize,
    rows: usize,
    (depth, columns): (usize, usize),
    overhead: Cycles,
) -> Cycles {
    let (count, steps) = (count as f32, gemm::row_cycles(machine.level, rows, depth, columns));
    let weight_bytes = count * (depth * columns.next_multiple_of(machine.level.lanes()) * size_of::<f32>()) as f32;
    machine.overlapping(rows.max(4) as f32 * (count * steps + overhead) + count * PRODUCT_CYCLES, weight_bytes)
}
