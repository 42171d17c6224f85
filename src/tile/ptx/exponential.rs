use cubecl::prelude::*;

/// `exp(factor * value)`. With `inline_ptx` it is a multiplication and `ex2`, where CUDA's library takes eight
/// instructions. The error is two units in the last place, as in the shader languages.
#[cube]
pub fn scaled_exp(value: f32, factor: f32, #[comptime] inline_ptx: bool) -> f32 {
    if inline_ptx {
        let exponent = value * (factor * std::f32::consts::LOG2_E);
        let power: f32;
        gpu_asm!("ex2.approx.ftz.f32 {power}, {exponent};", power = out(_) power, exponent = in(_) exponent, options(pure, nomem));
        power
    } else {
        (value * factor).exp()
    }
}
