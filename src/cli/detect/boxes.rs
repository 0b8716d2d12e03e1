//! Reads boxes from the outputs of the common families of detectors.

use clap::ValueEnum;

use crate::check;
use crate::cli::scores::{ranked, softmax};
use crate::error::Result;
use crate::executor::Region;
use crate::ir::Port;
use crate::tensor::Value;

/// Boxes with no number beyond this are fractions of the image, which they may overhang a little.
const LARGEST_FRACTION: f64 = 2.0;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum BoxFormat {
    Xyxy,
    Yxyx,
    Xywh,
    Cxcywh,
}

pub struct Detection {
    /// Left, top, right and bottom, in the pixels of the upright image.
    pub corners: [f64; 4],
    pub score: f64,
    pub class: Option<i64>,
}

/// Which outputs, by position, hold what.
#[derive(Clone, Copy)]
pub enum Convention {
    /// A list each, as from torchvision and TensorFlow.
    Lists { boxes: usize, scores: usize, classes: Option<usize>, count: Option<usize>, format: BoxFormat },
    /// DETR: centred boxes, and logits whose last class means "nothing".
    Queries { boxes: usize, logits: usize },
    /// Rows of a box, a score and a class, as from YOLO with its suppression built in. MMDeploy lists classes apart.
    Rows { rows: usize, classes: Option<usize> },
}

impl Convention {
    pub fn of(ports: &[Port]) -> Option<Self> {
        let find = |words: &[&str]| {
            let mut names = ports.iter().map(|port| port.name.to_lowercase());
            // TensorFlow also outputs what it had before suppression.
            names.position(|name| {
                words.iter().any(|word| name.contains(word)) && !name.contains("raw") && !name.contains("multiclass")
            })
        };
        let has_width = |port: usize, width| ports[port].ty.dims().last().and_then(|dim| dim.as_usize()) == Some(width);
        let classes = find(&["label", "class"]);
        match (find(&["box"]), find(&["score", "conf"]), find(&["logit"])) {
            (Some(boxes), Some(scores), _) => {
                let is_tensorflow = ports[boxes].name.starts_with("detection_boxes");
                let format = if is_tensorflow { BoxFormat::Yxyx } else { BoxFormat::Xyxy };
                Some(Self::Lists { boxes, scores, classes, count: find(&["num_det"]), format })
            }
            (Some(boxes), None, Some(logits)) => Some(Self::Queries { boxes, logits }),
            _ if ports.len() == 1 && ports[0].ty.dims().len() == 3 && has_width(0, 6) => {
                Some(Self::Rows { rows: 0, classes: None })
            }
            _ => Some(Self::Rows { rows: find(&["dets"]).filter(|&rows| has_width(rows, 5))?, classes }),
        }
    }

    /// The boxes that reach the threshold, the best first.
    pub fn decode(
        self,
        outputs: &[Value],
        format: Option<BoxFormat>,
        threshold: f64,
        region: Region,
    ) -> Result<Vec<Detection>> {
        let (mut found, own_format) = self.candidates(outputs)?;
        found.retain(|detection| detection.score >= threshold);
        found.sort_by(|a, b| b.score.total_cmp(&a.score));
        let are_fractions =
            found.iter().flat_map(|detection| detection.corners).all(|number| number <= LARGEST_FRACTION);
        let (width, height) =
            if are_fractions { (1.0, 1.0) } else { (region.resized.0.into(), region.resized.1.into()) };
        let x = |x: f64| region.left + (x / width).clamp(0.0, 1.0) * region.width;
        let y = |y: f64| region.top + (y / height).clamp(0.0, 1.0) * region.height;
        for detection in &mut found {
            let [a, b, c, d] = detection.corners;
            detection.corners = match format.unwrap_or(own_format) {
                BoxFormat::Xyxy => [x(a), y(b), x(c), y(d)],
                BoxFormat::Yxyx => [x(b), y(a), x(d), y(c)],
                BoxFormat::Xywh => [x(a), y(b), x(a + c), y(b + d)],
                BoxFormat::Cxcywh => [x(a - c / 2.0), y(b - d / 2.0), x(a + c / 2.0), y(b + d / 2.0)],
            };
        }
        Ok(found)
    }

    /// All boxes, with the model's own numbers.
    fn candidates(self, outputs: &[Value]) -> Result<(Vec<Detection>, BoxFormat)> {
        let floats = |output: usize| outputs[output].tensor()?.floats();
        let (numbers, width, format) = match self {
            Self::Lists { boxes, format, .. } => (floats(boxes)?, 4, format),
            Self::Queries { boxes, .. } => (floats(boxes)?, 4, BoxFormat::Cxcywh),
            Self::Rows { rows, .. } => {
                (floats(rows)?, outputs[rows].tensor()?.shape().last().map_or(5, |&width| width), BoxFormat::Xyxy)
            }
        };
        let count = numbers.len() / width;
        let list = |output: usize| {
            let (values, found) = (floats(output)?, outputs[output].tensor()?.shape());
            check!(
                values.len() == count,
                MismatchingShape,
                "expected a number for each of {count} boxes, found shape {found:?}"
            )?;
            Ok::<_, crate::Error>(values)
        };
        let column = |at: usize| numbers.chunks_exact(width).map(|row| row[at]).collect::<Vec<_>>();
        let (scores, classes) = match self {
            Self::Lists { scores, classes, count: valid, .. } => {
                let mut scores = list(scores)?;
                if let Some(&valid) = valid.map(floats).transpose()?.unwrap_or_default().first() {
                    scores.truncate(valid as usize);
                }
                (scores, classes.map(list).transpose()?)
            }
            Self::Queries { logits, .. } => {
                let mut logits = floats(logits)?;
                let classes = logits.len() / count.max(1);
                check!(
                    classes > 1,
                    MismatchingShape,
                    "expected logits for each of {count} boxes, found {}",
                    logits.len()
                )?;
                let best = logits.chunks_exact_mut(classes).map(|logits| {
                    softmax(logits);
                    let (class, score) = ranked(&logits[..classes - 1], 1, 0)[0];
                    (score, class as f64)
                });
                let (scores, classes) = best.unzip();
                (scores, Some(classes))
            }
            Self::Rows { .. } if width == 6 => (column(4), Some(column(5))),
            Self::Rows { classes, .. } => (column(4), classes.map(list).transpose()?),
        };
        let detection = |(at, (row, score)): (usize, (&[f64], f64))| Detection {
            corners: [row[0], row[1], row[2], row[3]],
            score,
            class: classes.as_ref().map(|classes: &Vec<f64>| classes[at] as i64),
        };
        Ok((numbers.chunks_exact(width).zip(scores).enumerate().map(detection).collect(), format))
    }
}
