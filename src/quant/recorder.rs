//! Records a profile while a model runs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::copier::Copier;
use super::layers::Layers;
use super::{Histogram, Profile, files};
use crate::check;
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::loader::Model;
use crate::options::Options;
use crate::tensor::{DType, Type, Value};

/// The profiles of the models on one HostManager, by their files.
pub struct Recorder {
    setting: String,
    bins: usize,
    profiles: Mutex<BTreeMap<PathBuf, Profile>>,
}

impl Recorder {
    /// A recorder, if `options` ask for profiles.
    pub fn of(options: &Options) -> Option<Arc<Self>> {
        let (setting, bins) = (options.dump_profile.clone(), options.num_histogram_bins);
        files::is_set(&setting).then(|| Arc::new(Self { setting, bins, profiles: Mutex::default() }))
    }

    /// Puts an observer before each layer.
    pub(super) fn instrument(self: &Arc<Self>, model: &mut Model) -> Result<()> {
        let layers = Layers::of(model)?;
        let path = self.register(&layers)?;
        let (mut copier, mut products) = (Copier::new(&layers.graph), layers.products.iter().peekable());
        for (id, node) in layers.graph.nodes().iter().enumerate() {
            let mut inputs = copier.enter(node);
            if let Some(layer) = products.next_if(|layer| layer.node == id) {
                let observer = Observe { recorder: Arc::clone(self), path: path.clone(), tensor: layer.input.clone() };
                inputs[0] = copier.b.apply(observer, &inputs[..1])?;
            }
            copier.copy(node, &inputs)?;
        }
        model.graph = copier.finish(&layers.graph);
        Ok(())
    }

    fn register(&self, layers: &Layers) -> Result<PathBuf> {
        let path = files::profile_path(&self.setting, layers.hash)?;
        let path = std::path::absolute(&path).unwrap_or(path);
        match self.profiles.lock().entry(path.clone()) {
            Entry::Occupied(known) => {
                let reason = "there is more than one graph to profile, so dump_profile must name a folder";
                check!(known.get().hash == layers.hash, InvalidOption, "{reason}")?;
            }
            Entry::Vacant(place) => {
                let tensors = layers
                    .products
                    .iter()
                    .map(|layer| (layer.input.clone(), Histogram::new(self.bins, layer.channels.unwrap_or(0))));
                let profile = Profile { hash: layers.hash, tensors: tensors.collect() };
                files::check_may_replace(&path)?;
                // A bad path fails now. An earlier profile stays until there is data to take its place.
                if !path.exists() {
                    profile.write(&path)?;
                }
                place.insert(profile);
                log::info!("recording a profile in {}", path.display());
            }
        }
        Ok(path)
    }

    /// Writes what all runs so far have seen.
    pub fn save(&self) -> Result<()> {
        let profiles = self.profiles.lock();
        let has_data = |profile: &Profile| !profile.tensors.values().all(Histogram::is_empty);
        let is_due = |profile: &Profile| has_data(profile) || profile.tensors.is_empty();
        profiles.iter().filter(|(_, own)| is_due(own)).try_for_each(|(path, profile)| profile.write(path))
    }
}

/// Passes its input on and counts its values.
struct Observe {
    recorder: Arc<Recorder>,
    path: PathBuf,
    tensor: String,
}

impl PartialEq for Observe {
    fn eq(&self, other: &Self) -> bool {
        self.tensor == other.tensor
    }
}

impl fmt::Debug for Observe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Observe({})", self.tensor)
    }
}

impl Operator for Observe {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        Ok(vec![cx.typed(0, DType::F32)?.clone().into()])
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let (tensor, mut profiles) = (cx.tensor(0)?, self.recorder.profiles.lock());
        if let Some(histogram) = profiles.get_mut(&self.path).and_then(|own| own.tensors.get_mut(&self.tensor)) {
            histogram.observe(tensor.as_slice()?);
        }
        Ok(vec![tensor.clone().into()])
    }

    fn folds(&self) -> bool {
        false
    }
}
