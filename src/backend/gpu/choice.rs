//! Chooses among the recipes for one node.

use std::sync::Arc;

use super::device::Device;
use super::driver::Routine;
use super::generate::{Recipe, Stage};
use crate::options::KernelChoice;
use crate::tensor::Bindings;

/// A recipe that can run with some sizes.
pub(super) struct Choice {
    pub recipe: usize,
    /// For its library stage.
    pub routine: Option<Arc<dyn Routine>>,
}

fn uses_library(recipe: &Recipe) -> bool {
    recipe.stages.iter().any(|stage| matches!(stage, Stage::Library { .. }))
}

/// The recipes that can run with these sizes, best first. A library is loaded only when the iteration reaches it.
pub(super) fn ranked<'a>(
    device: &'a Device,
    recipes: impl Iterator<Item = &'a Recipe>,
    bindings: &'a Bindings,
) -> impl Iterator<Item = Choice> + 'a {
    let cost = |recipe: &Recipe| match device.choice {
        KernelChoice::Libraries if uses_library(recipe) => 0.0,
        _ => recipe.cost.as_ref().and_then(|cost| cost(bindings)).unwrap_or(f64::MAX),
    };
    let allowed =
        recipes.enumerate().filter(|(_, recipe)| device.choice != KernelChoice::Generated || !uses_library(recipe));
    let mut costs: Vec<_> = allowed.map(|(index, recipe)| (cost(recipe), index, recipe)).collect();
    costs.sort_by(|a, b| a.0.total_cmp(&b.0));
    costs.into_iter().filter_map(|(_, index, recipe)| {
        let problem = recipe.stages.iter().find_map(|stage| match stage {
            Stage::Library { problem, .. } => Some(problem(bindings)),
            Stage::Kernel(_) => None,
        });
        let routine = match problem {
            Some(problem) => Some(device.driver.routine(&problem?)?),
            None => None,
        };
        Some(Choice { recipe: index, routine })
    })
}
