//! Inputs that have broken kernels of this kind.

mod every_family;
mod extremes;
mod layouts;
mod numbers;
mod products;
mod traces;
