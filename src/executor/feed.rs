//! Turns files into tensors for one input of a model.

use std::fmt;
use std::path::Path;

use image::RgbaImage;

use super::form::Form;
use super::picture::Target;
use super::{
    ArrayForm, ChannelOrder, FileKind, Fit, Layout, Picture, Preprocessing, Region, Statistics, files, tensor_file,
};
use crate::error::{Context, Result};
use crate::ir::{Port, Quantization};
use crate::runtime::contain_panic;
use crate::tensor::{DType, Number, Tensor};
use crate::{check, error};

const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATION: [f64; 3] = [0.229, 0.224, 0.225];
/// 224 of 256 pixels.
const IMAGENET_CROP: f64 = 0.875;

/// A [`Preprocessing`] with its open choices made for one input. It prints as a sentence that tells them.
#[derive(Clone, Debug)]
pub struct Feed {
    choices: Preprocessing,
    dtype: DType,
    quantization: Option<Quantization>,
    form: Form,
    fit: Fit,
    statistics: Statistics,
    range: (f64, f64),
    /// For each channel, the element that each of the 256 samples becomes.
    tables: Vec<Tensor>,
}

impl Feed {
    pub fn new(port: &Port, choices: &Preprocessing) -> Result<Self> {
        Self::choose(port, choices).within(|| format!("input {:?}", port.name))
    }

    fn choose(port: &Port, choices: &Preprocessing) -> Result<Self> {
        let (mut form, dtype) = (Form::of(port, choices)?, port.ty.dtype());
        if let Some((width, height)) = choices.size {
            let fixed = (form.width.unwrap_or(width), form.height.unwrap_or(height));
            let (w, h) = fixed;
            check!(
                fixed == (width, height),
                MismatchingShape,
                "the model fixes the size {w}x{h}, found {width}x{height}"
            )?;
        }
        let (width, height) = choices.size.or(choices.usual_size).unzip();
        (form.width, form.height) = (form.width.or(width), form.height.or(height));
        if choices.kind == FileKind::Image {
            form.channels.get_or_insert(3);
        }

        let (is_color, is_real) = (form.channels != Some(1), dtype.is_float() || port.quantization.is_some());
        let usual =
            if is_color && is_real && choices.range.is_none() { Statistics::ImageNet } else { Statistics::none() };
        let plain = if dtype == DType::I8 { (-128.0, 127.0) } else { (0.0, 255.0) };
        let mut feed = Self {
            dtype,
            quantization: port.quantization,
            form,
            fit: choices.fit.unwrap_or(Fit::Crop(if is_color { IMAGENET_CROP } else { 1.0 })),
            statistics: choices.statistics.clone().unwrap_or(usual),
            range: choices.range.unwrap_or(if is_real { (0.0, 1.0) } else { plain }),
            tables: Vec::new(),
            choices: choices.clone(),
        };
        if let Some(channels) = form.channels {
            feed.tables = feed.tables_for(channels)?;
        }
        Ok(feed)
    }

    /// The batch size, if the model fixes it.
    pub fn fixed_rows(&self) -> Option<usize> {
        self.form.rows.filter(|&rows| rows > 0)
    }

    fn size(&self) -> Option<(u32, u32)> {
        self.form.width.zip(self.form.height)
    }

    /// Zeros in the shape of one image.
    pub(super) fn blank(&self) -> Result<Tensor> {
        let size =
            self.size().ok_or_else(|| error!(UnsupportedShape, "the model cannot be built without an image size"))?;
        Tensor::zeros(self.dtype, &self.form.shape(self.form.channels.unwrap_or(3), size))
    }

    /// One file as a batch of one, and the part of the image that it shows. An error names the file.
    pub fn read(&self, path: &Path) -> Result<(Tensor, Option<Region>)> {
        if self.choices.kind == FileKind::TensorText {
            let text = files::read_text(path)?;
            return Ok((self.text_tensor(&text).within(|| path.display())?, None));
        }
        let bytes = files::read(path)?;
        let convert = || match self.choices.kind {
            FileKind::ImageOrArray(form) if tensor_file::is_npy(&bytes) => {
                Ok((self.array_tensor(&tensor_file::decode_npy(bytes.clone().into())?, form)?, None))
            }
            _ => self.image_tensor(&bytes).map(|(tensor, region)| (tensor, Some(region))),
        };
        contain_panic(convert).flatten().within(|| path.display())
    }

    fn image_tensor(&self, bytes: &[u8]) -> Result<(Tensor, Region)> {
        let target = self.size().map(|size| Target { size, fit: self.fit, filter: self.choices.filter });
        let picture = Picture::decode_to(bytes, target.filter(|_| self.fit != Fit::Exact))?;
        let size @ (width, height) = picture.pixels.dimensions();
        let (w, h) = (self.form.width.unwrap_or(width), self.form.height.unwrap_or(height));
        check!(size == (w, h), MismatchingShape, "expected an image of {w}x{h} pixels, found {width}x{height}")?;

        let tables = match self.form.channels {
            Some(_) => self.tables.clone(),
            None => self.tables_for(if picture.is_grey { 1 } else { 3 })?,
        };
        let tensor = Tensor::build(self.dtype, &self.form.shape(tables.len(), size), |mut view| {
            let fill = match self.dtype.size() {
                1 => Self::fill::<1>,
                2 => Self::fill::<2>,
                4 => Self::fill::<4>,
                _ => Self::fill::<8>,
            };
            fill(self, &picture.pixels, &tables, view.bytes_mut());
            Ok(())
        })?;
        Ok((tensor, picture.region))
    }

    fn fill<const BYTES: usize>(&self, image: &RgbaImage, tables: &[Tensor], tensor: &mut [u8]) {
        let (pixels, tensor) = (image.as_chunks::<4>().0, tensor.as_chunks_mut::<BYTES>().0);
        for (channel, table) in tables.iter().enumerate() {
            let table = &table.bytes().as_chunks::<BYTES>().0[..256];
            let color = if self.choices.order == ChannelOrder::Bgr { 2 - channel } else { channel };
            let sample = |pixel: &[u8; 4]| table[usize::from(pixel[color & 3])];
            match (tables.len(), self.form.layout) {
                (1, _) => tensor.iter_mut().zip(pixels).for_each(|(to, pixel)| *to = table[luma(pixel)]),
                (_, Layout::Nchw) => {
                    tensor[channel * pixels.len()..].iter_mut().zip(pixels).for_each(|(to, pixel)| *to = sample(pixel));
                }
                (_, Layout::Nhwc) => {
                    tensor.chunks_exact_mut(3).zip(pixels).for_each(|(to, pixel)| to[channel] = sample(pixel));
                }
            }
        }
    }

    fn tables_for(&self, channels: usize) -> Result<Vec<Tensor>> {
        let table = |&(scale, offset): &(f64, f64)| {
            Tensor::from_fn(self.dtype, &[256], |sample| Ok(self.element(sample as f64 * scale + offset)))
        };
        self.lines(channels, (0.0, 255.0))?.iter().map(table).collect()
    }

    /// For each channel, the scale and offset that normalize samples from `least` to `greatest`.
    fn lines(&self, channels: usize, (least, greatest): (f64, f64)) -> Result<Vec<(f64, f64)>> {
        let (mean, deviation) = match &self.statistics {
            Statistics::Given { mean, deviation } => (mean.clone(), deviation.clone()),
            Statistics::ImageNet => {
                let (mut mean, mut deviation) = (IMAGENET_MEAN.map(|mean| mean * 255.0), IMAGENET_DEVIATION);
                if self.choices.order == ChannelOrder::Bgr {
                    mean.reverse();
                    deviation.reverse();
                }
                (mean.to_vec(), deviation.to_vec())
            }
        };
        for found in [mean.len(), deviation.len()] {
            let fits = found == 1 || found == channels;
            check!(
                fits,
                InvalidOption,
                "the normalization has figures for {found} channels, and the input has {channels}"
            )?;
        }
        check!(deviation.iter().all(|value| value.is_normal()), InvalidOption, "a standard deviation cannot be 0")?;
        let stretch = (self.range.1 - self.range.0) / (greatest - least);
        let line = |channel: usize| {
            let scale = stretch / deviation[channel % deviation.len()];
            (scale, self.range.0 - mean[channel % mean.len()] * scale - least * stretch)
        };
        Ok((0..channels).map(line).collect())
    }

    fn element(&self, value: f64) -> Number {
        let Some((least, greatest)) = self.dtype.integer_range() else { return Number::Float(value) };
        let code = self.quantization.map_or(value, |q| value / f64::from(q.scale) + f64::from(q.zero_point));
        Number::Int((code.round_ties_even() as i128).clamp(least, greatest))
    }

    fn array_tensor(&self, array: &Tensor, form: ArrayForm) -> Result<Tensor> {
        let Some(layout) = form.layout else {
            let ((scale, offset), samples) = (self.lines(1, form.range)?[0], array.numbers()?);
            return Tensor::from_fn(self.dtype, array.shape(), |at| {
                Ok(self.element(samples.float(at) * scale + offset))
            });
        };
        let sizes = match (array.shape(), layout) {
            (&[height, width], _) => [1, height, width],
            (&[c, h, w] | &[1, c, h, w], Layout::Nchw) | (&[h, w, c] | &[1, h, w, c], Layout::Nhwc) => [c, h, w],
            (found, _) => {
                return Err(error!(MismatchingShape, "expected an array with one image, found shape {found:?}"));
            }
        };
        check!(!array.is_empty(), MismatchingShape, "the array is empty")?;
        self.rearranged(array, layout, sizes, &self.lines(sizes[0], form.range)?)
    }

    fn text_tensor(&self, text: &str) -> Result<Tensor> {
        let values = tensor_file::parse_numbers(text)?;
        let Some((&[1.0, channels, height, width], values)) = values.split_first_chunk() else {
            return Err(error!(InvalidData, "expected the first line to be 1, channels, height and width"));
        };
        let sizes = [channels, height, width].map(|size| size as usize);
        check!(!values.is_empty(), InvalidData, "there are no values")?;
        let array = Tensor::from_floats(DType::F64, &sizes, values)?;
        self.rearranged(&array, Layout::Nchw, sizes, &vec![(1.0, 0.0); sizes[0]])
    }

    /// Normalizes an array of these channels, height and width, and puts it in the model's layout.
    fn rearranged(&self, array: &Tensor, from: Layout, sizes: [usize; 3], lines: &[(f64, f64)]) -> Result<Tensor> {
        let ([channels, height, width], samples) = (sizes, array.numbers()?);
        let area = height * width;
        Tensor::from_fn(self.dtype, &self.form.shape(channels, (width as u32, height as u32)), |at| {
            let (channel, pixel) =
                if self.form.layout == Layout::Nchw { (at / area, at % area) } else { (at % channels, at / channels) };
            let sample =
                samples.float(if from == Layout::Nchw { channel * area + pixel } else { pixel * channels + channel });
            Ok(self.element(sample * lines[channel].0 + lines[channel].1))
        })
    }
}

/// ITU-R BT.601's weights, in 16 bits.
fn luma(&[red, green, blue, _]: &[u8; 4]) -> usize {
    (19595 * usize::from(red) + 38470 * usize::from(green) + 7471 * usize::from(blue) + (1 << 15)) >> 16
}

impl fmt::Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let filter = format!("{:?}", self.choices.filter).to_lowercase();
        match (self.size(), self.fit) {
            (None, _) | (_, Fit::Exact) => write!(f, "original size")?,
            (Some((width, height)), Fit::Stretch) => write!(f, "stretched to {width}x{height} ({filter})")?,
            (Some((width, height)), Fit::Crop(fraction)) => {
                write!(f, "central {:.1}% resized to {width}x{height} ({filter})", fraction * 100.0)?;
            }
        }
        let colors = if self.form.channels == Some(1) {
            "grey".to_owned()
        } else {
            format!("{:?}", self.choices.order).to_uppercase()
        };
        write!(f, ", {colors}, {} to {}", self.range.0, self.range.1)?;
        match &self.statistics {
            Statistics::ImageNet => write!(f, ", ImageNet normalization")?,
            none if *none == Statistics::none() => {}
            Statistics::Given { mean, deviation } => {
                let mean: Vec<_> =
                    mean.iter().map(|mean| (mean * (self.range.1 - self.range.0) / 255.0) as f32).collect();
                write!(f, ", mean {mean:?}, deviation {deviation:?}")?;
            }
        }
        write!(f, ", {} {}", self.dtype, format!("{:?}", self.form.layout).to_uppercase())
    }
}
