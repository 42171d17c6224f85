//! Floating-point arithmetic. Approximate instructions are as exact as the host's library.

use super::decoder::unknown;
use super::elementwise::{binary, general, ternary, unary};
use super::{Decoded, Decoder, Operation};
use crate::number::{Exact, Format, Rounding};

/// The modifiers that say how a result is finished.
#[derive(Clone, Copy)]
pub struct Finish {
    rounding: Rounding,
    flushes: bool,
    range: Option<(f64, f64)>,
    /// `.sat` makes 0 of a NaN, which the other limits keep.
    clears_nan: bool,
}

impl Finish {
    pub fn of(d: &mut Decoder<'_>, format: Format) -> Self {
        let (clears_nan, is_rectified, stays_finite) = (d.has("sat"), d.has("relu"), d.has("satfinite"));
        let most = if stays_finite { format.greatest() } else { f64::INFINITY };
        let range = match (clears_nan, is_rectified) {
            (true, _) => Some((0.0, 1.0)),
            (_, true) => Some((0.0, most)),
            _ => stays_finite.then_some((-most, most)),
        };
        Self { rounding: d.rounding().unwrap_or(Rounding::NearestEven), flushes: d.has("ftz"), range, clears_nan }
    }

    pub fn is_plain(&self) -> bool {
        self.rounding == Rounding::NearestEven && self.range.is_none() && !self.flushes
    }

    #[inline]
    pub fn input(&self, format: Format, code: u64) -> f64 {
        if self.flushes { format.flush(format.decode(code)) } else { format.decode(code) }
    }

    #[inline]
    pub fn output(&self, format: Format, value: Exact) -> u64 {
        let value = match self.range {
            Some(_) if self.clears_nan && value.nearest.is_nan() => 0f64.into(),
            Some((least, _)) if value.nearest <= least => least.into(),
            Some((_, most)) if value.nearest >= most => most.into(),
            _ => value,
        };
        let code = format.encode(value, self.rounding);
        if self.flushes { format.nearest(format.flush(format.decode(code))) } else { code }
    }
}

pub fn arithmetic(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let Some((format, count)) = d.ty(0)?.floats() else { return unknown() };
    if format == Format::BF16 {
        d.needs(80)?;
    }
    d.allow(&["approx", "full"]);
    let finish = Finish::of(d, format);
    if matches!(d.opcode(), "min" | "max") {
        extreme(d, Floats { format, count, finish })
    } else if format == Format::F32 && finish.rounding == Rounding::NearestEven && finish.range.is_none() {
        on_host(d, finish.flushes).unwrap_or_else(|| rounded(d, Floats { format, count, finish }))
    } else {
        rounded(d, Floats { format, count, finish })
    }
}

/// The f32 instructions that the host's own vector instructions can do.
fn on_host(d: &mut Decoder<'_>, flushes: bool) -> Option<Decoded<Operation>> {
    let tidy = move |x: f32| if flushes && x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x };
    Some(match d.opcode() {
        "add" => binary(d, move |a, b| tidy(tidy(a) + tidy(b))),
        "sub" => binary(d, move |a, b| tidy(tidy(a) - tidy(b))),
        "mul" => binary(d, move |a, b| tidy(tidy(a) * tidy(b))),
        "div" => binary(d, move |a, b| tidy(tidy(a) / tidy(b))),
        "fma" | "mad" if !flushes => ternary(d, f32::mul_add),
        "fma" | "mad" => ternary(d, move |a, b, c| tidy(tidy(a).mul_add(tidy(b), tidy(c)))),
        "neg" => unary(d, move |a| -tidy(a)),
        "abs" => unary(d, move |a| tidy(a).abs()),
        "rcp" => unary(d, move |a| tidy(tidy(a).recip())),
        "sqrt" => unary(d, move |a| tidy(a).sqrt()),
        "ex2" => unary(d, move |a: f32| tidy(a.exp2())),
        "copysign" => binary(d, |sign, magnitude: f32| magnitude.copysign(sign)),
        _ => return None,
    })
}

/// The floats in one register.
#[derive(Clone, Copy)]
struct Floats {
    format: Format,
    count: u32,
    finish: Finish,
}

impl Floats {
    fn map<const N: usize>(self, d: &mut Decoder<'_>, f: fn([f64; N]) -> Exact) -> Decoded<Operation> {
        let Self { format, count, finish } = self;
        general(d, move |sources: [u64; N]| {
            (0..count).map(|nth| nth * format.bits).fold(0, |packed, shift| {
                let values = sources.map(|source| finish.input(format, source >> shift));
                packed | finish.output(format, f(values)) << shift
            })
        })
    }
}

fn rounded(d: &mut Decoder<'_>, floats: Floats) -> Decoded<Operation> {
    match d.opcode() {
        "add" => floats.map(d, |[a, b]| Exact::sum(a, b)),
        "sub" => floats.map(d, |[a, b]| Exact::sum(a, -b)),
        "mul" => floats.map(d, |[a, b]| Exact::product(a, b)),
        "div" => floats.map(d, |[a, b]| Exact::quotient(a, b)),
        "fma" | "mad" => floats.map(d, |[a, b, c]| Exact::multiply_add(a, b, c)),
        "neg" => floats.map(d, |[a]| (-a).into()),
        "abs" => floats.map(d, |[a]| a.abs().into()),
        "copysign" => floats.map(d, |[sign, magnitude]| magnitude.copysign(sign).into()),
        "rcp" => floats.map(d, |[a]| Exact::quotient(1.0, a)),
        "sqrt" => floats.map(d, |[a]| Exact::square_root(a)),
        "rsqrt" => floats.map(d, |[a]| a.sqrt().recip().into()),
        "ex2" => floats.map(d, |[a]| a.exp2().into()),
        "lg2" => floats.map(d, |[a]| a.log2().into()),
        "sin" => floats.map(d, |[a]| a.sin().into()),
        "cos" => floats.map(d, |[a]| a.cos().into()),
        "tanh" => floats.map(d, |[a]| a.tanh().into()),
        _ => unknown(),
    }
}

/// Unlike Rust's own, this is sure to put -0 below +0.
#[inline]
fn greater(a: f64, b: f64) -> f64 {
    if a == b { f64::from_bits(a.to_bits() & b.to_bits()) } else { a.max(b) }
}

fn greater_or_nan(a: f64, b: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { greater(a, b) }
}

fn extreme(d: &mut Decoder<'_>, floats: Floats) -> Decoded<Operation> {
    let is_plain_f32 = floats.format == Format::F32 && !floats.finish.flushes;
    match (d.opcode(), d.has("NaN"), d.operands.len() - 1) {
        ("max", false, 2) if is_plain_f32 => binary(d, |a: f32, b: f32| greater(a.into(), b.into()) as f32),
        ("min", false, 2) if is_plain_f32 => binary(d, |a: f32, b: f32| -greater((-a).into(), (-b).into()) as f32),
        ("max", false, 2) => floats.map(d, |[a, b]| greater(a, b).into()),
        ("min", false, 2) => floats.map(d, |[a, b]| (-greater(-a, -b)).into()),
        ("max", true, 2) => floats.map(d, |[a, b]| greater_or_nan(a, b).into()),
        ("min", true, 2) => floats.map(d, |[a, b]| (-greater_or_nan(-a, -b)).into()),
        ("max", false, 3) => floats.map(d, |[a, b, c]| greater(greater(a, b), c).into()),
        ("min", false, 3) => floats.map(d, |[a, b, c]| (-greater(greater(-a, -b), -c)).into()),
        _ => unknown(),
    }
}
