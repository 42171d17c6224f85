//! The stand-ins against the PTX manual, and the mistakes that they must not forgive.

use cubecl::prelude::*;

use super::*;
use crate::testing::{client, integers, read};
use crate::tile::executor::Executor;
use crate::tile::layout::{Axis, Element, Operand, Projection};

type Four = Const<4>;

fn scratch<S: Numeric>(executor: &Executor) -> ComptimeOptionArgs<Scratch<S>> {
    Some(ScratchLaunch::new(executor.rows(1, 1024, Element::F32).argument(), 1024)).into()
}

fn buffer(client: &Client, values: impl Iterator<Item = f32>, element: Element) -> Operand {
    Operand::new(client.create_from_slice(&element.encode(values)), element, Projection::default())
}

/// Rows of 16 halves. Lane `l` names row `l % 16`, and its second half from lane 16 on.
#[derive(CubeType)]
struct PlainRows {
    start: usize,
    /// Lanes 0 and `swap` trade their addresses.
    swap: usize,
}

#[cube]
impl Addresses for PlainRows {
    fn of_lane(rows: &Self, lane: usize, #[comptime] _register: usize) -> Address {
        let lane = select(lane == 0 || lane == rows.swap, rows.swap - lane, lane);
        Address::of(rows.start + lane % 16 * 16 + lane / 16 * 8)
    }
}

/// The manual's own sequence, for a row-major 16×16 A and a row-major B after it. Each lane stores its four sums.
#[cube(launch)]
fn multiply(operands: &[u16], scratch: &mut ComptimeOption<Scratch<u16>>, lanes: &mut [Sums], swap: usize) {
    let mut memory = CubeMemory::<u16, Const<1>>::new(scratch, 0usize, 512usize, 128usize, false);
    for index in range_stepped(lane(), 512usize, LANES) {
        memory.set_line(Address::of(index), Vector::new(operands[index]));
    }
    memory.sync();
    let mut a = Registers::<OfA>::new(1usize, true);
    let mut b = Registers::<OfB>::new(1usize, true);
    a.load_matrices::<u16, Const<1>, PlainRows>(0usize, &memory, &PlainRows { start: 0usize, swap }, 1usize, false);
    b.load_matrices::<u16, Const<1>, PlainRows>(
        0usize,
        &memory,
        &PlainRows { start: 256usize, swap: 0usize },
        1usize,
        true,
    );
    lanes[lane()] = mma_sync(Sums::new(0.0f32), &a, 0usize, &b, 0usize, Element::Bf16);
}

#[test]
fn sums_lie_where_the_manual_puts_them_unless_two_lanes_are_swapped() {
    let executor @ Executor { client, .. } = &Executor::of(&client());
    let values = integers(512, &mut fastrand::Rng::with_seed(1));
    let operands = buffer(client, values.iter().copied(), Element::Bf16);
    let run = |swap: usize| {
        let lanes = executor.rows(32, 4, Element::F32);
        let (cubes, units) = (CubeCount::new_single(), CubeDim::new_1d(32));
        multiply::launch(client, cubes, units, operands.buffer_argument(), scratch(executor), lanes.argument(), swap);
        read(client, &lanes.buffer)
    };
    let cell = |at: usize| {
        let (group, thread, nth) = (at / 16, at / 4 % 4, at % 4);
        let (row, column) = (if nth < 2 { group } else { group + 8 }, thread * 2 + (nth & 1));
        (0..16).map(|k| values[row * 16 + k] * values[256 + k * 16 + column]).sum()
    };
    let expected: Vec<f32> = (0..128).map(cell).collect();
    assert_eq!(run(0), expected);
    assert_ne!(run(1), expected);
}

/// Three copies in two groups. Stores their targets before any wait, after a wait for the first, and after one for all.
#[cube(launch)]
fn copy_in_groups(
    source: &[Vector<f32, Four>],
    scratch: &mut ComptimeOption<Scratch<f32>>,
    seen: &mut [Vector<f32, Four>],
) {
    let mut memory = CubeMemory::<f32, Four>::new(scratch, 0usize, 12usize, 128usize, false);
    let mut queue = CopyQueue::<f32, Four>::new(&memory, 3usize, 1usize);
    queue.copy(source, &mut memory, Address::of(0usize));
    queue.commit();
    queue.copy_first(&source[1..2], 3usize, &mut memory, Address::of(1usize));
    queue.commit();
    queue.copy(source, &mut memory, Address::of(2usize));
    #[unroll]
    for round in 0..3usize {
        queue.wait(&mut memory, comptime![2 - round]);
        for line in 0..3usize {
            seen[3 * round + line] = memory.line(Address::of(line));
        }
    }
}

#[test]
fn an_asynchronous_copy_is_nan_until_its_group_is_waited_for() {
    let executor @ Executor { client, .. } = &Executor::of(&client());
    let (source, seen) = (buffer(client, (1..=8u8).map(f32::from), Element::F32), executor.rows(9, 4, Element::F32));
    let (cubes, units) = (CubeCount::new_single(), CubeDim::new_1d(1));
    copy_in_groups::launch(client, cubes, units, source.buffer_argument(), scratch(executor), seen.argument());
    let (nan, first, second) = ([f32::NAN; 4], [1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 0.0]);
    let expected = [nan, nan, nan, first, nan, nan, first, second, nan];
    assert_eq!(format!("{:?}", read(client, &seen.buffer)), format!("{:?}", expected.as_flattened()));
}

#[allow(clippy::needless_range_loop, reason = "kernels have no iterators")]
#[cube(launch)]
fn copy_a_box(
    source: &[Vector<f32, Four>],
    map: &BoxMap<f32>,
    scratch: &mut ComptimeOption<Scratch<f32>>,
    seen: &mut [f32],
    parity: u32,
    #[comptime] bytes: usize,
) {
    let mut memory = CubeMemory::<f32, Four>::new(scratch, 0usize, 256usize, 1024usize, false);
    let mut barriers = CopyBarriers::new(1usize, 1usize, true);
    barriers.expect(0usize, bytes);
    barriers.copy::<f32, Four>(0usize, map, &Corner { slab: 0usize, row: 0usize, column: 0usize }, &mut memory, 0usize);
    barriers.wait::<f32, Four>(0usize, parity, map, source, &mut memory);
    for cell in 0..256usize {
        seen[cell] = memory.element(Address::of(0usize), cell);
    }
}

#[test]
fn a_box_lands_swizzled_and_padded_with_zeros_but_only_at_the_right_wait() {
    let executor @ Executor { client, .. } = &Executor::of(&client());
    // Seven rows of 30, in which each cell holds one more than its offset.
    let projection = Projection::new(Axis::default(), Axis::new([(7, 32)]), Axis::new([(30, 1)]));
    let source = Operand { projection, ..buffer(client, (1..=224u8).map(f32::from), Element::F32) };
    let run = |columns: usize, parity: u32, bytes: usize| {
        let (map, seen) = (source.box_map([8, columns], true).unwrap(), executor.rows(8, 32, Element::F32));
        let (cubes, units) = (CubeCount::new_single(), CubeDim::new_1d(1));
        copy_a_box::launch(
            client,
            cubes,
            units,
            source.buffer_argument(),
            map,
            scratch(executor),
            seen.argument(),
            parity,
            bytes,
        );
        read(client, &seen.buffer)[..8 * columns].to_vec()
    };
    // The manual's figures, as the chunk that each place holds, for each 128 bytes.
    let patterns: [(usize, &[[usize; 8]]); 3] = [
        (8, &[[0, 1, 2, 3, 4, 5, 6, 7], [1, 0, 3, 2, 5, 4, 7, 6]]),
        (16, &[[0, 1, 2, 3, 4, 5, 6, 7], [1, 0, 3, 2, 5, 4, 7, 6], [2, 3, 0, 1, 6, 7, 4, 5], [3, 2, 1, 0, 7, 6, 5, 4]]),
        (32, &std::array::from_fn::<_, 8, _>(|row| std::array::from_fn(|place| place ^ row))),
    ];
    for (columns, pattern) in patterns {
        let cell = |at: usize| {
            let unswizzled = at / 32 * 32 + pattern[at / 32][at / 4 % 8] * 4 + at % 4;
            let (row, column) = (unswizzled / columns, unswizzled % columns);
            if row < 7 && column < 30 { (row * 32 + column + 1) as f32 } else { 0.0 }
        };
        assert_eq!(run(columns, 0, 32 * columns), (0..8 * columns).map(cell).collect::<Vec<_>>());
    }
    assert!(run(32, 1, 1024).iter().all(|it| it.is_nan()), "the wrong parity");
    assert!(run(32, 0, 512).iter().all(|it| it.is_nan()), "too few bytes announced");
}
