//! Inputs that have broken kernels of this kind.

mod every_family;
mod products;
mod traces;
