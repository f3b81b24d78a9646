//! The tensors that ranks exchange.

use std::fmt;

use oxteam_base::{Error, Result};

use crate::bytes::Bytes;

/// What an [`Array`]'s elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ElementType {
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u64`.
    U64,
    /// `u8`.
    U8,
}

/// How a reduction combines the ranks' elements. Integers wrap around on overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The greatest.
    Max,
    /// The least.
    Min,
}

mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {
        const TYPE: super::ElementType;
        fn fold(into: &mut [Self], more: &[Self], how: super::Reduce);
    }
}

/// `f32`, `f64`, `i32`, `i64`, `u64` or `u8`.
pub trait Element: sealed::Sealed {}

macro_rules! elements {
    ($($type:ident $name:ident $add:path, $multiply:path;)*) => {
        $(impl Element for $type {}
        impl sealed::Sealed for $type {
            const TYPE: ElementType = ElementType::$name;

            fn fold(into: &mut [Self], more: &[Self], how: Reduce) {
                let pairs = into.iter_mut().zip(more);
                match how {
                    Reduce::Sum => pairs.for_each(|(a, b)| *a = $add(*a, *b)),
                    Reduce::Product => pairs.for_each(|(a, b)| *a = $multiply(*a, *b)),
                    Reduce::Max => pairs.for_each(|(a, b)| *a = (*a).max(*b)),
                    Reduce::Min => pairs.for_each(|(a, b)| *a = (*a).min(*b)),
                }
            }
        })*

        impl ElementType {
            pub(crate) const ALL: &[Self] = &[$(Self::$name),*];

            pub(crate) fn size(self) -> usize {
                match self { $(Self::$name => size_of::<$type>()),* }
            }

            /// Reduces equally long `parts`, in their order.
            pub(crate) fn reduce(self, parts: &[Bytes], how: Reduce) -> Bytes {
                match self { $(Self::$name => reduce::<$type>(parts, how)),* }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$name => stringify!($type)),* })
            }
        }
    };
}

elements! {
    f32 F32 std::ops::Add::add, std::ops::Mul::mul;
    f64 F64 std::ops::Add::add, std::ops::Mul::mul;
    i32 I32 i32::wrapping_add, i32::wrapping_mul;
    i64 I64 i64::wrapping_add, i64::wrapping_mul;
    u64 U64 u64::wrapping_add, u64::wrapping_mul;
    u8 U8 u8::wrapping_add, u8::wrapping_mul;
}

fn reduce<T: Element>(parts: &[Bytes], how: Reduce) -> Bytes {
    // A piece at a time, so that the result stays in the cache while every part is added.
    const PIECE: usize = 4096;
    let mut result: Vec<T> = Vec::with_capacity(parts[0].view::<T>().len());
    for first in parts[0].view::<T>().chunks(PIECE) {
        let start = result.len();
        result.extend_from_slice(first);
        for part in &parts[1..] {
            T::fold(&mut result[start..], &part.view()[start..], how);
        }
    }
    result.into()
}

/// A row-major tensor in host memory. Clones share its elements, which never change.
#[derive(Clone)]
pub struct Array {
    pub(crate) element_type: ElementType,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Bytes,
}

impl Array {
    /// Takes the values without copying them. There must be as many as the shape holds.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        let shape = shape.into();
        let count = values.len();
        if shape.iter().copied().try_fold(1, usize::checked_mul) != Some(count) {
            let problem = format!("the shape {shape:?} does not hold {count} value(s)");
            return Err(Error::config(problem));
        }
        Ok(Self { element_type: T::TYPE, shape, bytes: values.into() })
    }

    /// What its elements are.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// Its size in each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements, if they are of this type.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        let (held, wanted) = (self.element_type, T::TYPE);
        if held != wanted {
            return Err(Error::config(format!("the array holds {held}, not {wanted}")));
        }
        Ok(self.bytes.view())
    }

    /// An array of the same type and shape, with other elements.
    pub(crate) fn with_bytes(self, bytes: Bytes) -> Self {
        Self { bytes, ..self }
    }

    /// An array of the same type and shape of row, with other rows.
    pub(crate) fn with_rows(&self, rows: usize, bytes: Bytes) -> Self {
        Self { element_type: self.element_type, shape: [&[rows], self.row_shape()].concat(), bytes }
    }

    pub(crate) fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }
}

impl<T: Element> From<Vec<T>> for Array {
    /// Makes an array of one dimension.
    fn from(values: Vec<T>) -> Self {
        Self { element_type: T::TYPE, shape: vec![values.len()], bytes: values.into() }
    }
}

/// Equal arrays have the same type, shape and bits.
impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        (self.element_type, &self.shape, &*self.bytes)
            == (other.element_type, &other.shape, &*other.bytes)
    }
}

/// Its type and shape, as in `f32 [2, 3]`.
impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.element_type, self.shape)
    }
}
