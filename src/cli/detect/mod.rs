//! `detect`: each image's outputs as files, and its boxes drawn on a copy.

mod boxes;
mod draw;

use std::path::PathBuf;

use boxes::{BoxFormat, Convention, Detection};
use clap::Args;
use parking_lot::Mutex;
use serde_json::json;

use super::console::{self, Progress};
use super::file_names::{FileNames, file_safe};
use super::labels::Labels;
use super::values;
use crate::error::{Context, Error, Result};
use crate::executor::tensor_file::{self, Format};
use crate::executor::{Batch, Executor, Fit, ImageFlags, Item, PostProcessor, Preprocessing, Statistics, files};
use crate::tensor::{Tensor, Value};

const EXAMPLES: &str = "\
Examples:
  glow-onnxifi detect -m detr.onnx --labels coco.txt street.jpg
  glow-onnxifi detect -m ssd.onnx --threshold 0.3 --json -o found/ photos/";

/// Writes a model's outputs for each image, and draws the boxes that it finds
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Detect {
    /// The folder for the results
    #[arg(short, long, value_name = "FOLDER", default_value = "detections")]
    output: PathBuf,
    /// The format of the outputs
    #[arg(long, default_value = "npy")]
    format: Format,
    /// The least score of a box
    #[arg(short, long, value_name = "SCORE", default_value_t = 0.5)]
    threshold: f64,
    /// The names of the classes: one on each line, or as JSON
    #[arg(short, long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// The order of a box's four numbers [default: as the outputs' names suggest]
    #[arg(long)]
    box_format: Option<BoxFormat>,
    /// Print a line of JSON for each image
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    images: ImageFlags,
}

struct Report<'a> {
    flags: &'a Detect,
    labels: Labels,
    progress: Progress,
    names: Mutex<FileNames>,
}

impl Detect {
    pub fn execute(self) -> Result<usize> {
        let defaults = Preprocessing { usual_size: None, fit: Some(Fit::Stretch), ..Preprocessing::default() };
        let mut job = self.images.job(Preprocessing { statistics: Some(Statistics::none()), ..defaults.clone() })?;
        // The outputs of many detectors have no batch axis.
        job.batch_size.get_or_insert(1);
        let (labels, progress) =
            (Labels::read_without_gaps(self.labels.as_deref())?, Progress::new(job.source.count()));
        let report = Report { flags: &self, labels, progress, names: Mutex::default() };
        let mut executor = Executor::for_job(job);
        executor.register_post_processor(|| &report);
        let mut pipeline = executor.load()?;
        match Convention::of(pipeline.session().outputs()) {
            Some(Convention::Queries { .. }) => {
                pipeline.set_preprocessing(&self.images.preprocessing.over(defaults)?)?
            }
            Some(_) => {}
            None => console::note("note: the outputs are not boxes with scores, so nothing is drawn"),
        }
        pipeline.feeds().for_each(|feed| console::note(format_args!("Preprocessing: {feed}")));
        std::fs::create_dir_all(&self.output).map_err(files::cannot_write(&self.output))?;
        pipeline.run()
    }
}

impl Report<'_> {
    fn new_file(&self, item: &Item, part: &str, extension: &str) -> PathBuf {
        let stem = format!("{}_{}", item.path().file_stem().unwrap_or_default().to_string_lossy(), file_safe(part));
        self.flags.output.join(format!("{}.{extension}", self.names.lock().unique(&stem)))
    }

    fn caption(&self, detection: &Detection) -> String {
        let class = detection.class.map(|class| self.labels.name(class).map_or(class.to_string(), console::plain));
        format!("{} {:.2}", class.unwrap_or_default(), detection.score).trim_start().to_owned()
    }

    fn process(&self, batch: &Batch<'_>, row: usize) -> Result<String> {
        let (item, ports, flags) = (&batch.items[row], &batch.signature.outputs, self.flags);
        let own = |output: usize| match &batch.outputs[output] {
            Value::Tensor(_) => batch.output_for(output, row).map(Value::Tensor),
            other => Ok(other.clone()),
        };
        let outputs = (0..ports.len()).map(own).collect::<Result<Vec<_>>>()?;
        let tensors: Vec<(String, Tensor)> =
            ports.iter().zip(&outputs).flat_map(|(port, value)| values::named(port, value)).collect();
        let mut written = Vec::new();
        for one in tensors.chunks(1) {
            let path = self.new_file(item, &one[0].0, &flags.format.extension());
            tensor_file::write(&path, flags.format, one)?;
            written.push(path);
        }
        let mut found = Vec::new();
        if let (Some(convention), Some(region)) = (Convention::of(ports), item.region) {
            found = convention.decode(&outputs, flags.box_format, flags.threshold, region)?;
            let path = self.new_file(item, "detections", "png");
            draw::boxes(item.path(), &found, &|detection| self.caption(detection), &path)?;
            written.push(path);
        }
        Ok(if flags.json { self.json(item, &found, &written) } else { self.text(item, &found, &written) })
    }

    fn json(&self, item: &Item, found: &[Detection], written: &[PathBuf]) -> String {
        let entry = |Detection { corners, score, class }: &Detection| {
            let label = class.and_then(|class| self.labels.name(class));
            json!({"box": corners.map(values::short), "score": values::short(*score), "class": class, "label": label})
        };
        let (found, written): (Vec<_>, Vec<_>) =
            (found.iter().map(entry).collect(), written.iter().map(|path| path.to_string_lossy()).collect());
        format!("{}\n", json!({"file": item.path().to_string_lossy(), "detections": found, "written": written}))
    }

    fn text(&self, item: &Item, found: &[Detection], written: &[PathBuf]) -> String {
        let boxes = found.iter().map(|detection| {
            let [left, top, right, bottom] = detection.corners;
            format!("  {} at ({left:.0}, {top:.0}) to ({right:.0}, {bottom:.0})\n", self.caption(detection))
        });
        let files = written.iter().map(|path| format!("  wrote {}\n", console::plain(path.display())));
        format!("{}\n{}", console::plain(item.path().display()), boxes.chain(files).collect::<String>())
    }
}

impl PostProcessor for &Report<'_> {
    fn process_outputs(&mut self, batch: &Batch<'_>) -> Result<usize> {
        for (row, item) in batch.items.iter().enumerate() {
            self.progress.advance(&self.process(batch, row).within(|| item.path().display())?)?;
        }
        Ok(0)
    }

    fn process_failure(&mut self, item: &Item, error: &Error) -> Result<()> {
        self.progress.fail(item, error, self.flags.json)
    }
}
