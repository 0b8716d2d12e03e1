//! The choices in turning a file into a model's input. What is left open, the model's input decides.

use clap::ValueEnum;

/// Each sample becomes `(sample - mean) / deviation * (high - low) / 255 + low`.
#[derive(Clone, Debug)]
pub struct Preprocessing {
    pub kind: FileKind,
    /// Width and height, for a model that leaves them open.
    pub size: Option<(u32, u32)>,
    /// The size to use if neither the model nor `size` gives one. Without any, images keep their own.
    pub usual_size: Option<(u32, u32)>,
    /// `None` crops a colour image as ImageNet classifiers expect, and a grey one to the model's proportions.
    pub fit: Option<Fit>,
    pub filter: Filter,
    pub layout: Option<Layout>,
    pub order: ChannelOrder,
    /// `None` is ImageNet's for three channels of floats, unless `range` is given.
    pub statistics: Option<Statistics>,
    /// Low and high. `None` is 0 to 1, or 0 to 255 for a model that takes plain integers.
    pub range: Option<(f64, f64)>,
}

impl Default for Preprocessing {
    fn default() -> Self {
        Self {
            kind: FileKind::Image,
            size: None,
            usual_size: Some((224, 224)),
            fit: None,
            filter: Filter::Bilinear,
            layout: None,
            order: ChannelOrder::Rgb,
            statistics: None,
            range: None,
        }
    }
}

/// What the files hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileKind {
    Image,
    /// An image, or a NumPy array of samples that is normalized and not resized. The contents tell which.
    ImageOrArray(ArrayForm),
    /// Glow's tensors as text: four NCHW sizes and then the values, which are used as they are.
    TensorText,
}

/// How a NumPy file holds an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ArrayForm {
    /// `None` for an array that is no image and keeps its shape.
    pub layout: Option<Layout>,
    /// The least and greatest sample, in place of 0 and 255.
    pub range: (f64, f64),
}

/// How an image of another size gets the model's. One that already has it is used as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    /// The centre, as much of it as this fraction of the largest part that has the model's proportions.
    Crop(f64),
    Stretch,
    /// Another size is an error.
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Layout {
    Nchw,
    Nhwc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ChannelOrder {
    Rgb,
    Bgr,
}

/// The mean and deviation of each channel.
#[derive(Clone, Debug, PartialEq)]
pub enum Statistics {
    /// Each colour gets its own figures, in either channel order.
    ImageNet,
    /// In the model's channel order, with the mean in samples from 0 to 255. One value serves all channels.
    Given { mean: Vec<f64>, deviation: Vec<f64> },
}

impl Statistics {
    pub fn none() -> Self {
        Self::Given { mean: vec![0.0], deviation: vec![1.0] }
    }
}
