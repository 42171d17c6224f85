//! Finds the tensors in a closure's inputs, state and result.

use std::hash::{Hash, Hasher};

use burn::backend::DispatchTensor;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Shape, Tensor};

/// A value that is made of tensors and of constants on the host: the inputs, the state or the result of a
/// [`Replay`](super::Replay).
///
/// It is implemented for tensors, [`KvCache`](crate::ops::KvCache), numbers and `bool`, and for tuples, arrays, vectors,
/// options and results of those. For a type of your own, visit every field:
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::replay::{Tensors, Visitor};
///
/// #[derive(Clone)]
/// struct Batch {
///     tokens: Tensor<2, Int>,
///     padding: Option<Tensor<2, Bool>>,
///     language: String,
/// }
///
/// impl Tensors for Batch {
///     fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
///         self.tokens.visit_tensors(visitor);
///         self.padding.visit_tensors(visitor);
///         visitor.constant(&self.language);
///     }
/// }
/// ```
pub trait Tensors: Clone {
    /// Shows the visitor each tensor and each constant, in the same order every time.
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>);
}

/// What [`Tensors::visit_tensors`] passes on to a value's fields.
pub struct Visitor<'a>(Task<'a>);

enum Task<'a> {
    Describe(&'a mut Signature),
    /// Puts in a tensor of the type that it is told, and hands out the one that was there.
    Exchange(&'a mut dyn FnMut(DType) -> DispatchTensor, &'a mut dyn FnMut(DispatchTensor)),
}

impl Visitor<'_> {
    /// Notes a value on the host. Each value of it gets a graph of its own.
    pub fn constant(&mut self, value: &(impl Hash + ?Sized)) {
        if let Task::Describe(signature) = &mut self.0 {
            value.hash(&mut signature.constants);
        }
    }
}

/// All that a graph fixes of a value.
#[derive(Clone, Default, PartialEq)]
pub struct Signature {
    pub tensors: Vec<(Shape, DType)>,
    constants: Bytes,
    device: Option<Device>,
    /// A graph cannot take or give one of the tensors: it has autodiff, is quantized or empty, or is on a second device.
    has_misfit: bool,
}

impl Signature {
    pub fn of(value: &mut impl Tensors) -> Self {
        let mut signature = Self::default();
        value.visit_tensors(&mut Visitor(Task::Describe(&mut signature)));
        signature
    }

    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    /// Whether a graph on `device` can take or give all the tensors.
    pub fn fits(&self, device: &Device) -> bool {
        !self.has_misfit && self.device().is_none_or(|it| it == device)
    }
}

/// Gives each of the value's tensors to `old`, and puts one from `new` in its place.
pub fn exchange(
    value: &mut impl Tensors,
    mut new: impl FnMut(DType) -> DispatchTensor,
    mut old: impl FnMut(DispatchTensor),
) {
    value.visit_tensors(&mut Visitor(Task::Exchange(&mut new, &mut old)));
}

/// Keeps what it is told to hash, so that no two constants collide.
#[derive(Clone, Default, PartialEq)]
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

impl<const D: usize, K: Basic> Tensors for Tensor<D, K> {
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
        match &mut visitor.0 {
            Task::Describe(signature) => {
                let (shape, dtype, device) = (self.shape(), self.dtype(), self.device());
                signature.has_misfit |= device.is_autodiff() || matches!(dtype, DType::QFloat(_)) || shape.contains(&0);
                signature.has_misfit |= *signature.device.get_or_insert_with(|| device.clone()) != device;
                signature.tensors.push((shape, dtype));
            }
            Task::Exchange(new, old) => {
                let replacement = Self::from_dispatch(new(self.dtype()));
                old(std::mem::replace(self, replacement).into_dispatch());
            }
        }
    }
}

impl<T: Tensors, const N: usize> Tensors for [T; N] {
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
        self.iter_mut().for_each(|it| it.visit_tensors(visitor));
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
        visitor.constant(&self.len());
        self.iter_mut().for_each(|it| it.visit_tensors(visitor));
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
        visitor.constant(&self.is_some());
        self.iter_mut().for_each(|it| it.visit_tensors(visitor));
    }
}

/// An error must hold no tensor.
impl<T: Tensors, E: Clone> Tensors for Result<T, E> {
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
        visitor.constant(&self.is_ok());
        self.iter_mut().for_each(|it| it.visit_tensors(visitor));
    }
}

impl Tensors for () {
    fn visit_tensors(&mut self, _: &mut Visitor<'_>) {}
}

macro_rules! tuples {
    ($(($($field:tt $type:ident),+))+) => {$(
        impl<$($type: Tensors),+> Tensors for ($($type,)+) {
            fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
                $(self.$field.visit_tensors(visitor);)+
            }
        }
    )+};
}

tuples!((0 A) (0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E) (0 A, 1 B, 2 C, 3 D, 4 E, 5 F));

macro_rules! numbers {
    ($($type:ty)+) => {$(
        impl Tensors for $type {
            fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
                visitor.constant(&self.to_ne_bytes());
            }
        }
    )+};
}

numbers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize f32 f64);

impl Tensors for bool {
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
        visitor.constant(self);
    }
}
