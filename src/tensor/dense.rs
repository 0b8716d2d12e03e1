//! The owned tensor.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use once_cell::sync::OnceCell;

use super::element::require_numeric;
use super::mapping;
use super::{
    Buffer, DType, Element, FileRange, Number, Numbers, Overflow, Purpose, Shape, TensorView, TensorViewMut,
    element_count, try_with_capacity,
};
use crate::error::Result;
use crate::limits::memory::{self, Charge};
use crate::{check, error, pool};

/// An element of a tensor of strings. It dereferences to `str`, and holds up to 24 bytes without an allocation.
pub type Text = compact_str::CompactString;

/// A dense, row-major, immutable array. Clones share their elements.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    storage: Arc<Storage>,
}

enum Storage {
    Owned(Buffer),
    /// Part of a model's file or bytes, where nothing is aligned. A copy is made only if typed access needs one.
    Borrowed {
        bytes: Bytes,
        aligned: OnceCell<Buffer>,
        /// What `bytes` maps, if they are a mapping of their own.
        file: Option<FileRange>,
    },
    /// The name of a weight that has yet to arrive.
    Pending(String),
    Strings {
        strings: Vec<Text>,
        _charge: Charge,
    },
}

impl Tensor {
    /// Makes a tensor by letting `fill` write its elements, which start as zeros.
    pub fn build(dtype: DType, shape: &[usize], fill: impl FnOnce(TensorViewMut<'_>) -> Result<()>) -> Result<Self> {
        check!(dtype != DType::String, UnsupportedDataType, "strings have no form as plain bytes")?;
        let mut buffer = Buffer::zeroed(element_count(shape)? * dtype.size())?;
        fill(TensorViewMut::new(dtype, shape, buffer.bytes_mut())?)?;
        Self::from_buffer(dtype, shape, buffer)
    }

    /// All zeros, or empty strings.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        if dtype != DType::String {
            return Self::build(dtype, shape, |_| Ok(()));
        }
        Self::from_string_fn(shape, |_| Ok(Text::default()))
    }

    pub(crate) fn from_buffer(dtype: DType, shape: &[usize], buffer: Buffer) -> Result<Self> {
        super::view::check_length(dtype, shape, buffer.len())?;
        Ok(Self { dtype, shape: shape.into(), storage: Arc::new(Storage::Owned(buffer)) })
    }

    /// Takes little-endian elements without copying them.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Self> {
        super::view::check_length(dtype, shape, bytes.len())?;
        Ok(Self {
            dtype,
            shape: shape.into(),
            storage: Arc::new(Storage::Borrowed { bytes, aligned: OnceCell::new(), file: None }),
        })
    }

    /// Takes little-endian elements that lie in a file. Many are not read before they are used.
    pub(crate) fn from_file(dtype: DType, shape: &[usize], range: FileRange) -> Result<Self> {
        super::view::check_length(dtype, shape, range.len())?;
        let Some(bytes) = range.map() else { return Self::from_buffer(dtype, shape, range.read(Purpose::Lasting)?) };
        let storage = Storage::Borrowed { bytes, aligned: OnceCell::new(), file: Some(range) };
        Ok(Self { dtype, shape: shape.into(), storage: Arc::new(storage) })
    }

    /// Stands for the weight `name` while a model loads. It has no elements, and a graph builder makes a placeholder
    /// of it instead of a constant.
    pub(crate) fn pending(name: &str, dtype: DType, shape: &[usize]) -> Result<Self> {
        check!(dtype != DType::String, UnsupportedDataType, "strings cannot be deferred")?;
        element_count(shape)?;
        Ok(Self { dtype, shape: shape.into(), storage: Arc::new(Storage::Pending(name.to_owned())) })
    }

    /// The name of a [pending](Self::pending) tensor.
    pub(crate) fn pending_name(&self) -> Option<&str> {
        if let Storage::Pending(name) = &*self.storage { Some(name) } else { None }
    }

    /// Copies row-major elements. Fails unless there are as many as `shape` says.
    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Self::from_buffer(T::DTYPE, shape, Buffer::copy_of(bytemuck::cast_slice(elements))?)
    }

    /// A tensor of row-major strings. Fails unless there are as many as `shape` says.
    pub fn from_strings(shape: &[usize], strings: Vec<String>) -> Result<Self> {
        Self::from_texts(shape, strings.into_iter().map(Text::from).collect())
    }

    /// [`Self::from_strings`] for strings in the form that a tensor keeps.
    pub fn from_texts(shape: &[usize], strings: Vec<Text>) -> Result<Self> {
        let (expected, found) = (element_count(shape)?, strings.len());
        check!(expected == found, MismatchingShape, "shape {shape:?} holds {expected} strings, found {found}")?;
        let _charge = Charge::new(strings.iter().map(|text| size_of::<Text>() + heap_bytes(text)).sum())?;
        Ok(Self { dtype: DType::String, shape: shape.into(), storage: Arc::new(Storage::Strings { strings, _charge }) })
    }

    /// Computes each string from its flat index, and stops as soon as they take too much memory.
    pub(crate) fn from_string_fn(shape: &[usize], mut element: impl FnMut(usize) -> Result<Text>) -> Result<Self> {
        const BYTES_PER_CHARGE: usize = 1 << 14;
        let (mut so_far, mut uncharged) = (Charge::NONE, 0);
        let mut strings = try_with_capacity(element_count(shape)?)?;
        for index in 0..element_count(shape)? {
            let text = element(index)?;
            uncharged += heap_bytes(&text);
            if uncharged >= BYTES_PER_CHARGE {
                so_far.add(std::mem::take(&mut uncharged))?;
            }
            strings.push(text);
        }
        drop(so_far);
        Self::from_texts(shape, strings)
    }

    /// Computes each element from its flat index. Floats round to nearest and integers wrap.
    pub fn from_fn(dtype: DType, shape: &[usize], mut element: impl FnMut(usize) -> Result<Number>) -> Result<Self> {
        Self::encode(dtype, shape, Overflow::Saturate, &mut element)
    }

    fn encode(
        dtype: DType,
        shape: &[usize],
        overflow: Overflow,
        element: &mut dyn FnMut(usize) -> Result<Number>,
    ) -> Result<Self> {
        require_numeric(dtype)?;
        Self::build(dtype, shape, |mut view| {
            for (index, bytes) in view.bytes_mut().chunks_exact_mut(dtype.size()).enumerate() {
                element(index)?.encode(dtype, overflow, bytes);
            }
            Ok(())
        })
    }

    /// Rounds `values` to any numeric type.
    pub fn from_floats(dtype: DType, shape: &[usize], values: &[f64]) -> Result<Self> {
        Self::from_fn(dtype, &[values.len()], |index| Ok(Number::Float(values[index])))?.reshaped(shape)
    }

    /// Converts `values` to any numeric type.
    pub fn from_ints(dtype: DType, shape: &[usize], values: &[i64]) -> Result<Self> {
        Self::from_fn(dtype, &[values.len()], |index| Ok(Number::Int(values[index].into())))?.reshaped(shape)
    }

    /// Builds a tensor from elements of `sources`, which have this type. `locate` maps each flat index of the result
    /// to a source and a flat index in it.
    pub(crate) fn assemble(
        dtype: DType,
        shape: &[usize],
        sources: &[&Self],
        locate: &mut dyn FnMut(usize) -> Result<(usize, usize)>,
    ) -> Result<Self> {
        if dtype == DType::String {
            return Self::from_string_fn(shape, |index| {
                let (source, at) = locate(index)?;
                let text = &sources[source].strings()?[at];
                if text.is_heap_allocated() {
                    memory::check_room(text.len(), 1)?;
                }
                Ok(text.clone())
            });
        }
        let sources: Vec<&[u8]> = sources.iter().map(|source| source.bytes()).collect();
        Self::build(dtype, shape, |mut view| {
            for (index, element) in view.bytes_mut().chunks_exact_mut(dtype.size()).enumerate() {
                let (source, at) = locate(index)?;
                element.copy_from_slice(&sources[source][at * dtype.size()..][..dtype.size()]);
            }
            Ok(())
        })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis; none for a scalar.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether an axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements as little-endian bytes, **not necessarily aligned**. Empty for strings.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match &*self.storage {
            Storage::Owned(buffer) => buffer.bytes(),
            Storage::Borrowed { bytes, .. } => bytes,
            Storage::Strings { .. } | Storage::Pending(_) => &[],
        }
    }

    /// The elements to write, if this tensor owns them and has no clone.
    pub(super) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        if let Storage::Owned(buffer) = Arc::get_mut(&mut self.storage)? { Some(buffer.bytes_mut()) } else { None }
    }

    /// An aligned view. This copies elements that lie misaligned in a model's bytes, once.
    pub fn view(&self) -> Result<TensorView<'_>> {
        let bytes = match &*self.storage {
            Storage::Borrowed { bytes, aligned, .. } if bytes.as_ptr().addr() % self.dtype.size() != 0 => {
                aligned.get_or_try_init(|| Buffer::copy_of(bytes))?.bytes()
            }
            _ => self.bytes(),
        };
        TensorView::new(self.dtype, &self.shape, bytes)
    }

    /// The elements as `T`, which must be the tensor's own element type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        check!(T::DTYPE == self.dtype, MismatchingDataType, "expected {}, found {}", T::DTYPE, self.dtype)?;
        Ok(self.view()?.as_slice())
    }

    /// A copy of the elements as any type of their size.
    pub fn to_vec<T: Pod>(&self) -> Vec<T> {
        self.bytes().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }

    /// The elements in row-major order, or an error if they are not strings.
    #[inline]
    pub fn strings(&self) -> Result<&[Text]> {
        match &*self.storage {
            Storage::Strings { strings, .. } => Ok(strings),
            _ => Err(error!(MismatchingDataType, "expected strings, found {}", self.dtype)),
        }
    }

    /// Reads elements of any numeric type.
    pub(crate) fn numbers(&self) -> Result<Numbers<'_>> {
        Numbers::new(self.dtype, self.bytes())
    }

    /// The elements widened to `f64`.
    pub fn floats(&self) -> Result<Vec<f64>> {
        self.widened(Number::to_f64)
    }

    /// The elements as `i64`, saturating.
    pub fn ints(&self) -> Result<Vec<i64>> {
        self.widened(|number| number.to_i128().clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }

    fn widened<T>(&self, widen: fn(Number) -> T) -> Result<Vec<T>> {
        memory::check_room(self.len(), size_of::<T>())?;
        let mut wide = Vec::with_capacity(self.len());
        wide.extend(self.numbers()?.iter().map(widen));
        Ok(wide)
    }

    /// Converts between numeric types as ONNX's Cast does.
    pub(crate) fn cast(&self, dtype: DType, overflow: Overflow) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let numbers = self.numbers()?;
        Self::encode(dtype, &self.shape, overflow, &mut |index| Ok(numbers.get(index)))
    }

    /// The same elements under another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        check!(element_count(shape)? == self.len(), MismatchingShape, "cannot view {:?} as {shape:?}", self.shape)?;
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    /// An equal tensor that does not keep the bytes of a model alive. Whatever outlives loading goes through this.
    pub(crate) fn detached(&self) -> Result<Self> {
        self.detached_for(Purpose::Lasting)
    }

    pub(crate) fn detached_for(&self, purpose: Purpose) -> Result<Self> {
        const PIECE: usize = 2 << 20;
        let Storage::Borrowed { bytes, file, .. } = &*self.storage else { return Ok(self.clone()) };
        if let Some(range) = file {
            return Self::from_buffer(self.dtype, &self.shape, range.read(purpose)?);
        }
        let mut copy = Buffer::zeroed_for(purpose, bytes.len())?;
        pool::for_each_chunk(copy.bytes_mut(), PIECE, |index, piece| {
            let source = &bytes[index * PIECE..][..piece.len()];
            piece.copy_from_slice(source);
            mapping::release(source);
        });
        Self::from_buffer(self.dtype, &self.shape, copy)
    }

    /// The tensor's memory, if nothing else shares it; else the tensor back.
    pub fn into_buffer(mut self) -> Result<Buffer, Self> {
        match Arc::get_mut(&mut self.storage) {
            Some(Storage::Owned(buffer)) => Ok(std::mem::take(buffer)),
            _ => Err(self),
        }
    }

    /// A hint that the elements have been copied or packed. If they lie in a mapped file, they leave resident memory.
    pub fn release_pages(&self) {
        self.release_part(self.bytes());
    }

    /// [`Self::release_pages`] for some of [`Self::bytes`].
    pub(crate) fn release_part(&self, part: &[u8]) {
        if let Storage::Borrowed { .. } = &*self.storage {
            mapping::release(part);
        }
    }

    /// Set if the elements are borrowed, and then their file if they are a mapping of their own.
    pub(super) fn lender(&self) -> Option<Option<&FileRange>> {
        if let Storage::Borrowed { file, .. } = &*self.storage { Some(file.as_ref()) } else { None }
    }

    /// Equal for tensors that share their elements.
    pub(crate) fn storage_id(&self) -> usize {
        Arc::as_ptr(&self.storage).addr()
    }
}

/// With the allocator's header and rounding.
fn heap_bytes(text: &Text) -> usize {
    if text.is_heap_allocated() { text.len() + 32 } else { 0 }
}

/// Bit for bit, so a NaN equals itself.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.bytes()) == (other.dtype, &other.shape, other.bytes())
            && (self.dtype != DType::String || self.strings().ok() == other.strings().ok())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<String> = match (&*self.storage, self.numbers()) {
            (Storage::Strings { strings, .. }, _) => {
                strings.iter().take(SHOWN).map(|text| format!("{text:?}")).collect()
            }
            (_, Ok(numbers)) => (numbers.iter().take(SHOWN))
                .map(|number| match number {
                    Number::Float(value) => format!("{value:?}"),
                    Number::Int(value) => value.to_string(),
                })
                .collect(),
            _ => Vec::new(),
        };
        let more = if self.len() > shown.len() { ", ..." } else { "" };
        write!(f, "{}{:?} {{{}{more}}}", self.dtype, self.shape, shown.join(", "))
    }
}
