//! Products with a quantized operand under any plan, against the host's decoding of the same bits.

use cubecl::prelude::*;
use cubecl::quant::scheme::{QuantValue, ScaleDtype, ue8m0_to_f32};
use cubecl::{e2m1, e4m3, e5m2};
use fastrand::Rng;

use super::{Product, ProductLaunch, Strided};
use crate::bridge::quantized::Weight;
use crate::testing::{for_each_sample, guards, random_element, random_matrices, random_plan, read_rows};
use crate::tile::{
    Axis, BlockFormat, Destination, Element, Executor, Instruction, Producer, Quantization, Scheme, scale_value,
};
use crate::tune::Tunable;

const VALUES: [QuantValue; 6] =
    [QuantValue::Q4F, QuantValue::Q8F, QuantValue::Q2F, QuantValue::E2M1, QuantValue::E4M3, QuantValue::E5M2];

fn decoded(code: u8, value: QuantValue) -> f32 {
    match value {
        QuantValue::E2M1 => e2m1::from_bits(code).to_f32(),
        QuantValue::E4M3 => e4m3::from_bits(code).to_f32(),
        QuantValue::E5M2 => e5m2::from_bits(code).to_f32(),
        integer => f32::from((code << (8 - integer.size_bits())) as i8 >> (8 - integer.size_bits())),
    }
}

/// Scales are powers of two, and the codes that are drawn are small multiples of a quarter, so that every sum is exact.
fn assert_random_plan_is_right(
    executor @ Executor { client, hardware, .. }: &Executor,
    sample: usize,
    random: &mut Rng,
) {
    let element = Some(random_element(random)).filter(|it| hardware.elements.contains(it)).unwrap_or(Element::F32);
    let value = VALUES[if sample % 3 == 2 { random.usize(2..VALUES.len()) } else { sample % 3 }];
    let block = random.choice([None, Some([32, 1]), Some([1, 32]), Some([1, 48]), Some([4, 8]), Some([3, 5])]).unwrap();
    let scale = random
        .choice([ScaleDtype::F32, ScaleDtype::F16, ScaleDtype::BF16, ScaleDtype::UE8M0, ScaleDtype::UE4M3])
        .unwrap();
    let (scheme, along_k) = (Scheme { value, block, scale, format: None }, random.bool());
    let [batch, m, mut n, mut k] = [2, random.choice([2, 40]).unwrap(), 90, 300].map(|most| random.usize(1..=most));
    let packed = if along_k { &mut k } else { &mut n };
    *packed = packed.next_multiple_of(random.choice([scheme.per_word(), 32]).unwrap());
    let strides = if along_k { [n * k, 1, k] } else { [n * k, n, 1] };

    let is_small = |code: &u8| decoded(*code, value).abs() <= 128.0 && (4.0 * decoded(*code, value)).fract() == 0.0;
    let small: Vec<u8> = (0..=u8::MAX >> (8 - scheme.bits())).filter(is_small).collect();
    let codes: Vec<u8> = (0..batch * n * k).map(|_| *random.choice(&small).unwrap()).collect();
    let word = |codes: &[u8]| codes.iter().rfold(0, |word, code| word << scheme.bits() | u32::from(*code));
    let words = guards::guarded(client, u32::as_bytes(&codes.chunks(scheme.per_word()).map(word).collect::<Vec<_>>()));

    let [across, deep] = block.unwrap_or([n, k]);
    let blocks = [n.div_ceil(across), k.div_ceil(deep)];
    let each = if block.is_some() { blocks[0] * blocks[1] } else { 0 };
    let scales: Vec<f32> = (0..(batch * each).max(1)).map(|_| ue8m0_to_f32(random.u8(126..=128))).collect();
    let stored = match scale {
        ScaleDtype::UE8M0 => scales.iter().map(|it| (it.to_bits() >> 23) as u8).collect(),
        ScaleDtype::UE4M3 => scales.iter().map(|it| e4m3::from_f32(*it).to_bits()).collect(),
        ScaleDtype::F16 => Element::F16.encode(scales.iter().copied()),
        ScaleDtype::BF16 => Element::Bf16.encode(scales.iter().copied()),
        ScaleDtype::F32 => Element::F32.encode(scales.iter().copied()),
    };
    let global = random.bool().then_some(0.5f32);
    let quantization = Quantization {
        scheme,
        scales: guards::guarded(client, &[&stored[..], &[0; 3][..stored.len().wrapping_neg() % 4]].concat()),
        scales_batch: Axis::new([(batch, each)]),
        scale_strides: [1, blocks[0]],
        high: None,
        global: global.map(|it| guards::guarded(client, &it.to_ne_bytes())),
    };

    let lhs = random_matrices(client, [batch, m, k], element, random);
    let rhs =
        Strided { buffer: &words, axes: [batch, k, n].into_iter().zip(strides).map(|it| Axis::new([it])).collect() };
    let product = Product::new(&Strided::new(&lhs.buffer, &lhs.metadata), &rhs, &[], [element; 2]);
    let product = Product { operation: "quantized-matmul", quantization: Some(quantization), ..product };
    let (plan, result) = (
        random_plan(&*product.family(), &product.signature(), hardware, random),
        executor.rows(batch * m, n, Element::F32),
    );
    ProductLaunch::new(executor, &product, plan).unwrap().store_rows(&result, Destination::Replace).unwrap();

    let weight = |batch: usize, term: usize, column: usize| {
        let scale = scales[batch * each + term / deep * blocks[0] + column / across] * global.unwrap_or(1.0);
        decoded(codes[batch * strides[0] + term * strides[1] + column * strides[2]], value) * scale
    };
    let cell =
        |at: usize| (0..k).map(|term| lhs.values[at / n * k + term] * weight(at / n / m, term, at % n)).sum::<f32>();
    assert!(read_rows(client, &result, batch * m * n) == (0..batch * m * n).map(cell).collect::<Vec<_>>());
}

#[test]
fn sampled_plans_read_codes_into_poisoned_memory() {
    for_each_sample(15, assert_random_plan_is_right);
}

/// Every byte of a block is random, but that its halves are small powers of two. So every sum is exact.
fn assert_random_plan_reads_blocks(
    executor @ Executor { client, hardware, .. }: &Executor,
    sample: usize,
    random: &mut Rng,
) {
    use BlockFormat::*;
    let (format, halves): (_, &[usize]) =
        [(Q4K, &[0, 2][..]), (Q6K, &[208]), (Q5_0, &[0]), (Q5K, &[0, 2]), (Q4_1, &[0, 2]), (Q5_1, &[0, 2])][sample % 6];
    let dims = [format.values() * random.usize(1..=768 / format.values()), random.usize(1..90)];
    let mut blocks: Vec<u8> =
        (0..dims[0] * dims[1] / format.values() * format.bytes()).map(|_| random.u8(..)).collect();
    for (block, at) in (0..blocks.len()).step_by(format.bytes()).flat_map(|it| halves.iter().map(move |at| (it, at))) {
        let half = half::f16::from_f32(random.choice([0.5, -0.5]).unwrap());
        blocks[block + at..][..2].copy_from_slice(&half.to_le_bytes());
    }
    let (values, planes) = (format.dequantize(&blocks), format.planes(&blocks).map(|it| guards::guarded(client, &it)));
    let (weight, is_transposed) = (Weight::of_blocks(format, dims, planes.each_ref()), random.usize(..3) == 0);
    let (weight, [k, n]) = if is_transposed { (weight.transposed(), [dims[1], dims[0]]) } else { (weight, dims) };
    let m = random.usize(1..=random.clone().choice([2, 40]).unwrap());
    let lhs = random_matrices(client, [1, m, k], Element::F32, random);
    let product = weight.of_rank(3).product(&Strided::new(&lhs.buffer, &lhs.metadata), Element::F32);
    let plan = random_plan(&*product.family(), &product.signature(), hardware, random);
    let result = executor.rows(m, n, Element::F32);
    ProductLaunch::new(executor, &product, plan).unwrap().store_rows(&result, Destination::Replace).unwrap();

    // A matrix instruction rounds a weight to tf32.
    let rounding = if plan.instruction == Instruction::Fma { 0.0 } else { 0.5f32.powi(10) };
    for (at, actual) in read_rows(client, &result, m * n).into_iter().enumerate() {
        let weight = |term: usize| values[if is_transposed { term * n + at % n } else { at % n * k + term }];
        let terms = || (0..k).map(|term| lhs.values[at / n * k + term] * weight(term));
        let (expected, size) = (terms().sum::<f32>(), terms().map(f32::abs).sum::<f32>());
        assert!((actual - expected).abs() <= rounding * size, "{format} under {plan}: {actual} for {expected} at {at}");
    }
}

#[test]
fn sampled_plans_read_blocks_into_poisoned_memory() {
    for_each_sample(12, assert_random_plan_reads_blocks);
}

#[cube(launch)]
fn decode_each(values: &mut [f32], #[comptime] value: QuantValue) {
    #[unroll]
    for nth in 0..comptime![32 / value.size_bits()] {
        // The code lies among set bits.
        let shift = comptime![(nth * value.size_bits()) as u32];
        let word = (UNIT_POS << shift) | comptime![!(((1u32 << value.size_bits()) - 1) << shift)];
        values[nth * CUBE_DIM as usize + UNIT_POS as usize] = crate::tile::code_value(word, CUBE_DIM - 1, nth, value);
    }
}

#[test]
fn every_code_in_every_place_has_the_hosts_value() {
    let client = crate::testing::client();
    for value in VALUES {
        let (codes, places) = (1usize << value.size_bits(), 32 / value.size_bits());
        let buffer = client.empty(4 * codes * places);
        // SAFETY: the length is the one just allocated.
        let argument = unsafe { BufferArg::from_raw_parts(buffer.clone(), codes * places) };
        decode_each::launch(&client, CubeCount::new_single(), CubeDim::new_1d(codes as u32), argument, value);
        for (at, actual) in crate::testing::read(&client, &buffer).into_iter().enumerate().take(codes * places) {
            let expected = decoded((at % codes) as u8, value);
            assert!(
                actual == expected || (actual.is_nan() && expected.is_nan()),
                "{value:?} at {at}: {actual} for {expected}"
            );
        }
    }
}

#[cube(launch)]
fn decode_each_scale(values: &mut [f32], #[comptime] dtype: ScaleDtype) {
    values[ABSOLUTE_POS] = scale_value::<u32>(ABSOLUTE_POS as u32, dtype, true);
}

#[test]
fn every_half_scale_that_is_cut_from_a_word_has_the_hosts_value() {
    let client = crate::testing::client();
    let hosts: [fn(u16) -> f32; 2] = [|it| half::f16::from_bits(it).to_f32(), |it| half::bf16::from_bits(it).to_f32()];
    for (dtype, host) in [ScaleDtype::F16, ScaleDtype::BF16].into_iter().zip(hosts) {
        let buffer = client.empty(4 << 16);
        decode_each_scale::launch(
            &client,
            CubeCount::new_1d(256),
            CubeDim::new_1d(256),
            crate::tile::words(&buffer),
            dtype,
        );
        for (bits, actual) in (0..=u16::MAX).zip(crate::testing::read(&client, &buffer)) {
            assert!(actual == host(bits) || (actual.is_nan() && host(bits).is_nan()), "{dtype:?} {bits:#x}: {actual}");
        }
    }
}
