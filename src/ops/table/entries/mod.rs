//! The entries, in a file for each subject. `docs/contributing.md` tells how to write one.

use burn::prelude::*;

use super::sample::Entry;

/// Defines `ENTRIES`. The first line names what the samples may use: the maker of operands, the extents, and the matrix
/// of a `rows` sample. An entry is `"op" on "kernel" { samples }`, whose samples come in this order:
///
/// | sample | becomes |
/// | --- | --- |
/// | `small Door "may be empty" => call;` | a `SmallSample` |
/// | `large "name" => call;` | a `LargeSample` |
/// | `small Door "may be empty" large "name" at [b, m, k, n] => call;` | one of each, with the same call |
/// | `rows Terms => function, reference;` | a `RowSample`, whose reference may be left out |
/// | `bare "name" ["problem"] => launch;` | a `BareSample` |
macro_rules! entries {
    ($it:ident, $sizes:pat, $x:ident; $($op:literal on $kernel:literal {
        $($(small $door:ident $may_be_empty:literal)? $(large $name:literal $(at $at:expr)?)? => $call:expr;)*
        $(rows $terms:expr => $function:expr $(, $reference:expr)?;)*
        $(bare $bare:literal $checked:expr => $launch:expr;)*
    })+) => {
        #[allow(unused_variables, reason = "few ops have four extents")]
        pub const ENTRIES: &[$crate::ops::table::Entry] = {
            use $crate::ops::table::sample::{Terms::*, *};
            &[$(Entry {
                op: $op,
                small: &[$($(SmallSample {
                    kernel: $kernel,
                    door: Door::$door,
                    may_be_empty: $may_be_empty,
                    text: stringify!($call),
                    call: |$it, $sizes| Ok(Tensor::into_dispatch($call)),
                },)?)*],
                large: &[$($(LargeSample {
                    kernel: $kernel,
                    name: $name,
                    text: stringify!($call),
                    call: |$it| {
                        $(let $sizes: [usize; 4] = $at;)?
                        Ok(Tensor::into_dispatch($call))
                    },
                },)?)*],
                rows: &[$(RowSample {
                    kernel: $kernel,
                    terms: $terms,
                    text: stringify!($function),
                    function: |$x| $function,
                    reference: |$x| entries!(@first $($reference,)? $function),
                },)*],
                #[cfg(test)]
                bare: &[$($crate::ops::table::bare::BareSample {
                    name: $bare,
                    checked: &$checked,
                    launch: |$it, $sizes| {
                        $launch;
                    },
                },)*],
            },)+]
        };
    };
    (@first $first:expr $(, $other:expr)?) => { $first };
}

mod attention;
mod layers;
mod products;
mod reductions;

pub const BY_SUBJECT: &[&[Entry]] = &[products::ENTRIES, layers::ENTRIES, reductions::ENTRIES, attention::ENTRIES];

/// Ones and twos in turn, with the type and device of `x`.
fn like<const D: usize>(x: &Tensor<2>, shape: [usize; D]) -> Tensor<D> {
    let values: Vec<f32> = (0..shape.iter().product()).map(|at: usize| (1 + at % 2) as f32).collect();
    Tensor::from_data(TensorData::new(values, shape), (&x.device(), x.dtype()))
}

/// The weights of a layer from the terms of `x` to three outputs.
fn weights(x: &Tensor<2>) -> Tensor<2> {
    like(x, [x.dims()[1], 3])
}

fn layer(x: Tensor<2>) -> Tensor<2> {
    burn::tensor::activation::relu(x.clone().matmul(weights(&x)) + like(&x, [1, 3]))
}

/// What [`layer`] gives for a row with no terms.
const BIAS: &[f64] = &[1.0, 2.0, 1.0];
