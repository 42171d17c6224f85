//! Whether a path gives the right attention on this device.

use super::{Attention, AttentionFamily, AttentionLaunch, Extents, Heads, Pass, Scores};
use crate::tile::{Element, Executor, Hardware, Merge, Path, Plan, Readback, Refusal};

/// Ragged, with more than one tile of rows, and with enough steps to go round a ring in each split.
const EXTENTS: Extents =
    Extents { batch: 1, key_heads: 1, group: 1, queries: 45, keys: 171, key_size: 32, value_size: 32 };
const SCALE: f32 = 0.25;
/// Values are at most 1, and a weight in bf16 has eight bits. A misplaced key or feature is off by far more.
const TOLERANCE: f32 = 0.01;

/// None if no plan takes `path`.
pub fn checked_plan(path: Path, hardware: &Hardware) -> Option<Plan> {
    let family = AttentionFamily { pass: Pass::Forward, element: path.element, size: EXTENTS.key_size };
    let suits = |it: &Plan| {
        let is_small = it.partitioning.m.tile() <= 32 && it.partitioning.k.tile() == 16;
        is_small && (it.instruction, it.load) == (path.instruction, path.load) && family.admits(it, hardware).is_ok()
    };
    Some(family.on_matrices(hardware).into_iter().rfind(suits)?.with_merge(Merge::Workspace(2)))
}

/// Runs a small causal forward pass, whose two products take their operands as the backward passes' do.
pub fn self_check(executor: &Executor, path: Path) -> Result<Readback<()>, Refusal> {
    let (Extents { queries, keys, key_size: size, .. }, Path { element, .. }) = (EXTENTS, path);
    let eighths = |count: usize, salt: usize| -> Vec<f32> {
        (0..count * size)
            .map(|at| ((((at + salt) as u32).wrapping_mul(0x9E37_79B1) >> 16) % 17) as f32 / 8.0 - 1.0)
            .collect()
    };
    let (query, key, value) = (eighths(queries, 0), eighths(keys, 1 << 20), eighths(keys, 1 << 21));
    let upload = |values: &[f32], element: Element| {
        let buffer = executor.client.create_from_slice(&element.encode(values.iter().copied()));
        Heads { buffer, stored: element.stored(), strides: [0, 0, size, 1] }
    };
    let scores = Scores { scale: SCALE, is_causal: true, ..Scores::default() };
    let (key_heads, value_heads) = (upload(&key, element), upload(&value, element));
    let problem = Attention {
        extents: EXTENTS,
        element,
        query: upload(&query, Element::F32),
        key: key_heads,
        value: value_heads,
        scores,
    };

    let plan = checked_plan(path, &executor.hardware).ok_or_else(|| Refusal::Missing(format!("plan on `{path}`")))?;
    let [output, statistics] = [size, 2].map(|columns| executor.rows(queries, columns, Element::F32));
    executor.fill(&output.buffer, f32::NAN.to_bits())?;
    AttentionLaunch::new(executor, &problem, (Pass::Forward, None), plan)?.forward(&output, &statistics)?;
    let output = executor.read(output.buffer);

    let expected = query.chunks(size).enumerate().flat_map(|(row, query)| {
        let weight = |key: &[f32]| (SCALE * key.iter().zip(query).map(|(a, b)| a * b).sum::<f32>()).exp();
        let weights: Vec<f32> = key.chunks(size).take(keys - queries + row + 1).map(weight).collect();
        let (total, value) = (weights.iter().sum::<f32>(), &value);
        (0..size).map(move |at| {
            weights.iter().zip(value.chunks(size)).map(|(weight, it)| weight * it[at]).sum::<f32>() / total
        })
    });
    let expected: Vec<f32> = expected.collect();
    Ok(Box::pin(async move {
        let is_close = |(actual, expected): &(f32, f32)| (expected - actual).abs() <= TOLERANCE;
        let right = output.await?.into_iter().zip(expected).filter(is_close).count();
        if right < queries * size {
            let cause = format!("`{plan}` got {} of {} values wrong", queries * size - right, queries * size);
            return Err(Refusal::FailedCheck { path: path.to_string(), cause });
        }
        Ok(())
    }))
}
