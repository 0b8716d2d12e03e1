//! A decoded model with its weights, from which graphs are built.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::external::ExternalData;
use super::facts::{Demand, Knowledge};
use super::frame::{Attempt, Frame, Scope};
use super::ops::map_keys;
use super::order::{self, given_names, outer_names, output_names, schedule};
use super::proto::{FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto};
use super::types::{Declared, Size};
use super::{rules, tensors, tied_weights};
use crate::error::{Context, Error, Result};
use crate::ir::ops::Sizes;
use crate::ir::{Builder, Metadata, Port, Signature};
use crate::loader::{Dialect, Guard, IR_VERSIONS, LoadOptions, Loaded, Model, Template, Weight};
use crate::tensor::{Dim, Input, Symbol, Tensor, Type, Value, element_count};
use crate::{check, error};

const NEWEST_IR_VERSION: i64 = *IR_VERSIONS.end();

pub struct Document {
    /// Without its initializers, which are in `weights`.
    graph: GraphProto,
    opsets: Vec<OperatorSetIdProto>,
    /// By name; each has a domain and an overload too.
    functions: HashMap<String, Vec<FunctionProto>>,
    external: ExternalData,
    weights: Vec<(String, Tensor)>,
    /// The graph's inputs that are not weights.
    inputs: Vec<(String, Declared)>,
    /// The ports as declared. Filled in only for a template.
    signature: Signature,
    metadata: Arc<Metadata>,
}

/// Why a graph could not be built, and the facts that might help.
struct Failure(Error, Option<Demand>);

impl Document {
    pub fn new(model: ModelProto, weights: Vec<Weight>, options: &LoadOptions) -> Result<Self> {
        let (version, metadata) = (model.ir_version(), Arc::new(metadata_of(&model)));
        let graph = model.graph.ok_or_else(|| error!(InvalidModel, "the model has no graph"))?;
        check!(
            version <= NEWEST_IR_VERSION,
            UnsupportedVersion,
            "IR versions up to {NEWEST_IR_VERSION} are supported, the model has {version}"
        )?;
        check!(!graph.output.is_empty(), InvalidModel, "the graph has no outputs")?;
        let mut opsets = model.opset_import;
        if opsets.is_empty() && version < 3 {
            opsets.push(OperatorSetIdProto { domain: None, version: Some(1) });
        }
        rules::version_of(&opsets, "").map_or(Ok(()), |version| rules::check_version("", version))?;
        let mut functions: HashMap<_, Vec<_>> = HashMap::new();
        for function in model.functions {
            functions.entry(function.name().to_owned()).or_default().push(function);
        }
        let external = ExternalData::new(options.folder.as_deref());
        let mut document = Self {
            graph,
            opsets,
            functions,
            external,
            weights: vec![],
            inputs: vec![],
            signature: Signature::default(),
            metadata,
        };
        document.check_operators()?;
        document.take_weights(weights, options.dialect)?;
        document.read_inputs()?;
        tied_weights::bypass_transposes(&mut document.graph.node, &document.weights);
        Ok(document)
    }

    /// Builds the graph, or becomes a template if that takes facts which only a run has.
    pub fn load(mut self) -> Result<Loaded> {
        let mut knowledge = self.least_knowledge();
        if knowledge.iter().all(|&known| known == Knowledge::Declared) {
            match self.build(&knowledge, &[]) {
                Ok(model) => return Ok(Loaded::Ready(Box::new(model))),
                Err(failure) => self.learn(failure, &mut knowledge, &[])?,
            }
        }
        self.signature = self.declared_signature();
        Ok(Loaded::Template(Arc::new(self)))
    }

    pub fn opsets(&self) -> &[OperatorSetIdProto] {
        &self.opsets
    }

    pub fn external(&self) -> &ExternalData {
        &self.external
    }

    /// The version of a domain for a graph or function with these imports.
    pub fn version_for(&self, imports: &[OperatorSetIdProto], domain: &str) -> Result<i64> {
        let version = rules::version_of(imports, domain).or_else(|| rules::version_of(&self.opsets, domain));
        // Tools often forget to import the domain of an operator that they add.
        let version = version.or((!domain.is_empty()).then_some(1));
        let version = version.ok_or_else(|| error!(InvalidModel, "the model imports no version of ai.onnx"))?;
        rules::check_version(domain, version).map(|()| version)
    }

    /// The model-local function that a node calls.
    pub fn function(&self, node: &NodeProto) -> Option<&FunctionProto> {
        let called = (rules::canonical(node.domain()), node.overload());
        let mut candidates = self.functions.get(node.op_type())?.iter();
        candidates.find(|function| (rules::canonical(function.domain()), function.overload()) == called)
    }

    /// Decodes those of a graph's dense and sparse initializers whose names are `wanted`.
    pub fn initializers<'g>(
        &self,
        graph: &'g GraphProto,
        wanted: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<(&'g str, Tensor)>> {
        let mut all = Vec::new();
        let mut add = |name: &'g str, decode: &dyn Fn() -> Result<Tensor>| -> Result<()> {
            all.extend(
                wanted(name).then(decode).transpose().within(|| format!("initializer {name:?}"))?.map(|t| (name, t)),
            );
            Ok(())
        };
        for proto in &graph.initializer {
            add(proto.name(), &|| tensors::dense(proto, &self.external))?;
        }
        for proto in &graph.sparse_initializer {
            add(proto.values.as_ref().map_or("", |values| values.name()), &|| tensors::sparse(proto, &self.external))?;
        }
        Ok(all)
    }

    /// Fails with the names of all operators that the outputs need and that have neither a rule nor a function.
    fn check_operators(&self) -> Result<()> {
        let (mut missing, mut called) = (BTreeSet::new(), HashSet::new());
        let given = given_names(&self.graph).collect();
        let mut bodies: Vec<(_, _, HashSet<&str>, _)> =
            vec![(&self.graph.node, output_names(&self.graph), given, &self.opsets)];
        while let Some((nodes, outputs, given, opsets)) = bodies.pop() {
            for node in schedule(nodes, &outputs, &|name| given.contains(name))?.nodes {
                let (domain, name) = (rules::canonical(node.domain()), node.op_type());
                let version = self.version_for(opsets, domain)?;
                match (rules::find(domain, name, version), self.function(node)) {
                    (Some(_), _) => {}
                    (None, Some(function)) if called.insert(std::ptr::from_ref(function)) => {
                        let (outputs, inputs) = (function.output.iter(), function.input.iter());
                        let (outputs, inputs) = (outputs.map(String::as_str), inputs.map(String::as_str));
                        bodies.push((&function.node, outputs.collect(), inputs.collect(), &function.opset_import));
                    }
                    (None, Some(_)) => {}
                    (None, None) => {
                        let separator = if domain.is_empty() { "" } else { "." };
                        missing.insert(format!("{domain}{separator}{name} (opset {version})"));
                    }
                }
                for graph in order::subgraphs(node) {
                    let given = given_names(graph).chain(outer_names(graph)).collect();
                    bodies.push((&graph.node, output_names(graph), given, opsets));
                }
            }
        }
        let list = missing.into_iter().collect::<Vec<_>>().join(", ");
        check!(list.is_empty(), UnsupportedOperator, "unsupported operators: {list}")
    }

    fn take_weights(&mut self, weights: Vec<Weight>, dialect: Dialect) -> Result<()> {
        let known: HashSet<&str> = given_names(&self.graph).collect();
        let declared: HashMap<&str, _> = self.graph.input.iter().map(|input| (input.name(), &input.r#type)).collect();
        let mut supplied = HashSet::new();
        for Weight { name, tensor, .. } in weights {
            check!(supplied.insert(name.clone()), InvalidName, "the weight {name:?} is given twice")?;
            // The Caffe2 host leaves its weights undeclared, or declares them loosely.
            if dialect == Dialect::Onnx {
                check!(known.contains(name.as_str()), InvalidName, "the weight {name:?} is no input of the graph")?;
                if let Some(Ok(declared)) = declared.get(name.as_str()).map(|ty| Declared::of(ty.as_ref())) {
                    check_weight(&declared, &tensor).within(|| format!("weight {name:?}"))?;
                }
            }
            self.weights.push((name, tensor));
        }
        let mut seen = HashSet::new();
        for (name, tensor) in self.initializers(&self.graph, &|name| !supplied.contains(name))? {
            check!(seen.insert(name), InvalidModel, "the initializer {name:?} is defined twice")?;
            self.weights.push((name.to_owned(), tensor));
        }
        (self.graph.initializer, self.graph.sparse_initializer) = (Vec::new(), Vec::new());
        Ok(())
    }

    fn read_inputs(&mut self) -> Result<()> {
        let weights: HashSet<&str> = self.weights.iter().map(|(name, _)| name.as_str()).collect();
        let mut seen = HashSet::new();
        for input in self.graph.input.iter().filter(|input| !weights.contains(input.name())) {
            let name = input.name();
            check!(!name.is_empty(), InvalidModel, "an input of the graph has no name")?;
            check!(seen.insert(name), InvalidModel, "the input {name:?} is defined twice")?;
            let declared = Declared::of(input.r#type.as_ref()).within(|| format!("input {name:?}"))?;
            let ty = declared.to_type(&mut |_| Dim::ONE);
            let shape: Vec<usize> = ty.dims().iter().filter_map(Dim::as_usize).collect();
            check!(
                element_count(&shape).is_ok(),
                UnsupportedShape,
                "the input {name:?} is too large to address: {ty}"
            )?;
            self.inputs.push((name.to_owned(), declared));
        }
        Ok(())
    }

    fn least_knowledge(&self) -> Vec<Knowledge> {
        let least = |declared: &Declared| if declared.has_rank() { Knowledge::Declared } else { Knowledge::Rank };
        self.inputs.iter().map(|(_, declared)| least(declared)).collect()
    }

    /// Raises `knowledge` to what a failed attempt demanded, or gives its error if there is nothing more to learn.
    fn learn(&self, Failure(error, demand): Failure, knowledge: &mut [Knowledge], inputs: &[Input<'_>]) -> Result<()> {
        let mut raise = |facts: &mut dyn Iterator<Item = (usize, Knowledge)>| {
            facts
                .filter(|&(input, level)| {
                    knowledge[input] < level && {
                        knowledge[input] = level;
                        true
                    }
                })
                .count()
                > 0
        };
        let learned = match demand {
            None => false,
            Some(Demand::Inputs(facts)) => raise(&mut facts.into_iter()),
            Some(Demand::Untraced) => {
                let is_small = |input: &usize| {
                    let shape = inputs.get(*input).and_then(Input::layout).map(|(_, shape)| shape);
                    shape.is_some_and(|shape| shape.iter().product::<usize>() <= Sizes::MAX_LEN)
                };
                let all = 0..self.inputs.len();
                raise(&mut all.clone().map(|input| (input, Knowledge::Shape)))
                    || raise(&mut all.filter(is_small).map(|input| (input, Knowledge::Value)))
            }
        };
        if learned { Ok(()) } else { Err(error) }
    }

    /// `inputs` may be empty if nothing beyond the declarations is to be known.
    fn build(&self, knowledge: &[Knowledge], inputs: &[Input<'_>]) -> Result<Model, Failure> {
        let attempt = Attempt::new(self);
        self.try_build(&attempt, knowledge, inputs).map_err(|error| Failure(error, attempt.demand.take()))
    }

    fn try_build(&self, attempt: &Attempt<'_>, knowledge: &[Knowledge], inputs: &[Input<'_>]) -> Result<Model> {
        let (mut b, mut ports, mut scope) = (Builder::new(), Ports::default(), Scope::new());
        for (index, ((name, declared), &known)) in self.inputs.iter().zip(knowledge).enumerate() {
            let shape = inputs.get(index).and_then(Input::layout).map(|(_, shape)| shape);
            let declared = match (known, shape) {
                (Knowledge::Declared, _) | (_, None) => declared.clone(),
                (Knowledge::Rank, Some(shape)) => declared.with_sizes(vec![Size::Unknown; shape.len()]),
                (_, Some(shape)) => declared.with_sizes(shape.iter().copied().map(Size::Fixed).collect()),
            };
            let port = ports.declare(name, &declared, &mut || b.new_input_size());
            let mut value = b.input(port.ty.clone());
            if known == Knowledge::Value
                && let (Type::Tensor(_), Value::Tensor(tensor)) = (&port.ty, inputs[index].to_value()?)
            {
                value = b.constant(tensor);
            }
            scope.insert(name, Some(value));
            ports.signature.inputs.push(port);
        }
        for (name, tensor) in &self.weights {
            scope.insert(name, Some(b.constant(tensor.clone())));
        }

        let outputs = Frame::root(attempt).import(&mut b, &self.graph.node, &output_names(&self.graph), scope)?;
        for (declared, &value) in self.graph.output.iter().zip(&outputs) {
            let (name, found) = (declared.name(), b.ty(value));
            // Exporters often declare stale shapes, but a wrong element type would mislead the caller.
            if let Ok(Declared::Tensor { dtype, .. }) = Declared::of(declared.r#type.as_ref()) {
                check!(dtype == found.dtype(), InvalidModel, "output {name:?}: declared as {dtype}, found {found}")?;
            }
            ports
                .signature
                .outputs
                .push(Port { map_keys: map_keys(&self.graph, name)?, ..Port::new(name, found.clone()) });
        }
        ports.signature.metadata = self.metadata.clone();
        Ok(Model { signature: ports.signature, graph: b.finish(&outputs) })
    }

    fn declared_signature(&self) -> Signature {
        let (mut b, mut ports) = (Builder::new(), Ports::default());
        for (name, declared) in &self.inputs {
            let port = ports.declare(name, declared, &mut || b.new_size());
            ports.signature.inputs.push(port);
        }
        for output in &self.graph.output {
            let unknown = Declared::Tensor { dtype: crate::tensor::DType::F32, sizes: None };
            let declared = Declared::of(output.r#type.as_ref()).unwrap_or(unknown);
            let port = ports.declare(output.name(), &declared, &mut || b.new_size());
            ports
                .signature
                .outputs
                .push(Port { map_keys: map_keys(&self.graph, output.name()).unwrap_or(None), ..port });
        }
        Signature { metadata: self.metadata.clone(), ..ports.signature }
    }
}

fn metadata_of(model: &ModelProto) -> Metadata {
    let of_graph = |field: fn(&GraphProto) -> &str| model.graph.as_ref().map(field).unwrap_or_default().to_owned();
    Metadata {
        producer_name: model.producer_name().to_owned(),
        graph_name: of_graph(GraphProto::name),
        domain: model.domain().to_owned(),
        description: model.doc_string().to_owned(),
        graph_description: of_graph(GraphProto::doc_string),
        version: model.model_version(),
        properties: model.metadata_props.iter().map(|entry| (entry.key().into(), entry.value().into())).collect(),
    }
}

impl Template for Document {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn instantiate(&self, inputs: &[Input<'_>]) -> Result<(Model, Vec<Guard>)> {
        self.signature.bind(inputs)?;
        let mut knowledge = self.least_knowledge();
        let model = loop {
            match self.build(&knowledge, inputs) {
                Ok(model) => break model,
                Err(failure) => self.learn(failure, &mut knowledge, inputs)?,
            }
        };
        let mut guards = Vec::new();
        for (index, (input, known)) in inputs.iter().zip(knowledge).enumerate() {
            guards.push(match (known, input.layout()) {
                (Knowledge::Declared, _) => continue,
                (Knowledge::Rank, Some((_, shape))) => Guard::Rank(index, shape.len()),
                (Knowledge::Shape, Some((_, shape))) => Guard::Shape(index, shape.into()),
                // The elements of a sequence never become constants.
                _ if matches!(model.signature.inputs[index].ty, Type::Sequence { .. }) => continue,
                _ => Guard::Value(index, input.to_value()?),
            });
        }
        Ok((model, guards))
    }
}

/// A signature under construction, in which sizes of one name share a symbol.
#[derive(Default)]
struct Ports {
    signature: Signature,
    symbols: HashMap<String, Symbol>,
}

impl Ports {
    fn declare(&mut self, name: &str, declared: &Declared, new_symbol: &mut dyn FnMut() -> Symbol) -> Port {
        let ty = declared.to_type(&mut |size| {
            let Some(size) = size else { return new_symbol().into() };
            let symbol = self.symbols.entry(size.to_owned()).or_insert_with(|| {
                let symbol = new_symbol();
                self.signature.symbol_names.push((symbol, size.to_owned()));
                symbol
            });
            (*symbol).into()
        });
        Port { has_rank: declared.has_rank(), ..Port::new(name, ty) }
    }
}

fn check_weight(declared: &Declared, tensor: &Tensor) -> Result<()> {
    let Declared::Tensor { dtype, sizes } = declared else {
        return Err(error!(MismatchingDataType, "the graph's input is not a tensor"));
    };
    check!(*dtype == tensor.dtype(), MismatchingDataType, "expected {dtype}, found {}", tensor.dtype())?;
    let (Some(sizes), shape) = (sizes, tensor.shape()) else { return Ok(()) };
    let differs = |(size, &found): (&Size, &usize)| matches!(size, Size::Fixed(expected) if *expected != found);
    let fits = sizes.len() == shape.len() && !sizes.iter().zip(shape).any(differs);
    let expected = || declared.to_type(&mut |_| Dim::from(-1));
    check!(fits, MismatchingShape, "expected shape {:?}, found {shape:?}", expected().dims())
}
