//! GridSample and the pooling of regions. Positions are worked out in float64, as their definitions do, since a
//! float32 position on a large image would be off by more than the result may be.

use std::fmt::Write;

use super::movement::mover;
use super::source::Source;
use super::{Buffer, Recipe, Site};
use crate::ir::ops::{Filter, GridSample, GridUnits, RoiMethod, RoiPool, Surround};
use crate::tensor::{DType, Dim, Number};

pub(super) fn grid_sample(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let &GridSample { filter, units, surround } = site.op()?;
    let is_nearest = matches!(filter, Filter::Nearest(_));
    let mut source = if is_nearest { mover(site, 0, Buffer::Input(0), Buffer::Output(0)) } else { Source::new(site) };
    if !is_nearest {
        source.input("X", 0).and(source.output()).filter(|scalar| scalar.dtype.is_float())?;
    }
    let double = source.input("GRID", 1).and(source.scalar(DType::F64))?;
    source.include(site.target.device.dialect.unfused_arithmetic());
    let flags = [
        ("BY_EDGES", units == GridUnits::Edges),
        ("BY_CENTRES", units == GridUnits::Centres),
        ("HAS_ZEROS", surround == Surround::Zeros),
        ("REFLECTS", surround == Surround::Reflection),
    ];
    flags.into_iter().for_each(|(name, flag)| source.define_flag(name, flag));
    source.define("TAPS", 2.0 * filter.radius());
    source.define(
        "CUBIC_A",
        double.literal(Number::Float(if let Filter::Cubic { a } = filter { a.into() } else { 0.0 })),
    );
    source.include(include_str!("c/grid_sample.h"));

    let ((channels, image), points) =
        (site.dims(0)[1..].split_last()?, &site.output_dims()[1..site.output_dims().len() - 1]);
    source.define_size("CHANNELS", &channels.at_least(1));
    let (points, axes) = (source.size(&points.iter().product::<Dim>().at_least(1)), image.len());
    let mut body = format!(
        "const int point = i / CHANNELS, pixel0 = point / {points};\nconst double weight0 = 1;\ndouble sum = 0;\n"
    );
    let mut loops = if is_nearest { "y[i] = 0;\n" } else { "" }.to_owned();
    for (axis, size) in image.iter().enumerate() {
        let (size, next) = (source.size(size), axis + 1);
        let _ = writeln!(body, "const double center{axis} = center_of(GRID((point + 1) * {axes} - {next}), {size});");
        let _ = writeln!(loops, "FOR_TAPS(center{axis}, {size}, pixel{axis}, weight{axis}, pixel{next}, weight{next})");
    }
    let (at, ends) = (format!("pixel{axes} * CHANNELS + i % CHANNELS"), "}".repeat(axes));
    let finish = match is_nearest {
        true => format!("y[i] = x[{at}];{ends}"),
        false => format!("sum += X({at}) * weight{axes};{ends}\nSET_Y(i, sum);"),
    };
    Some(source.for_each(&site.output_count(), &(body + &loops + &finish)).into())
}

pub(super) fn roi_pool(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (pool, mut source) = (site.op::<RoiPool>()?, Source::new(site));
    source.input("X", 0).and(source.input("REGIONS", 1)).and(source.input("IMAGES", 2)).and(source.output())?;
    source.scalar(DType::F64)?;
    source.allow_failure();
    source.include(site.target.device.dialect.unfused_arithmetic());
    let (samples, half_pixel) =
        if let RoiMethod::Align { samples, half_pixel, .. } = pool.method { (samples, half_pixel) } else { (0, false) };
    source.define_flag("ALIGNS", pool.method != RoiMethod::MaxOfPixels);
    source.define_flag("HALF_PIXEL", half_pixel);
    source.define_flag("TAKES_MAX", pool.takes_max());
    source.define("SAMPLES", samples);
    source.define("SCALE", source.scalar(DType::F32)?.literal(Number::Float(pool.scale.into())));
    source.include(include_str!("c/roi_pool.h"));
    ["BATCH", "HEIGHT", "WIDTH", "CHANNELS"]
        .iter()
        .zip(site.dims(0))
        .for_each(|(name, size)| source.define_size(name, size));
    ["BINS_DOWN", "BINS_ACROSS"].iter().zip(pool.bins).for_each(|(name, bins)| source.define_size(name, &bins.into()));
    for (axis, name) in ["REGION", "BIN_DOWN", "BIN_ACROSS", "CHANNEL"].iter().enumerate() {
        let coordinate = source.coordinate("i", site.output_dims(), axis);
        source.define(name, coordinate);
    }
    Some(source.for_each(&site.output_count(), include_str!("c/roi_pool.c")).into())
}
