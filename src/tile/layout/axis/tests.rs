//! Axes on the device against a host model that counts like an odometer, with no division.

use cubecl::prelude::*;

use crate::testing::client;
use crate::tile::layout::{Axis, AxisMap, Carrier};
use crate::tile::plan::Hardware;

/// The offset and the two positions of each coordinate.
fn model(carriers: &[Carrier]) -> Vec<[u32; 3]> {
    carriers.iter().fold(vec![[0; 3]], |outer, carrier| {
        let each = |at: [u32; 3]| {
            (0..carrier.extent).map(move |digit| {
                let mut at = at;
                at[0] += (if carrier.reversed { carrier.extent - 1 - digit } else { digit } * carrier.stride) as u32;
                carrier.slide.inspect(|(border, step)| at[1 + border] += (digit * step) as u32);
                at
            })
        };
        outer.into_iter().flat_map(each).collect()
    })
}

/// Some continue the one inside them, as the dimensions of a dense tensor do.
fn random_carriers(random: &mut fastrand::Rng) -> Vec<Carrier> {
    let mut carriers: Vec<Carrier> = Vec::new();
    for _ in 0..random.usize(0..5) {
        let continued = carriers.first().filter(|_| random.bool()).map(|inner| inner.extent * inner.stride);
        let carrier = Carrier {
            extent: random.usize(1..12),
            stride: continued.unwrap_or_else(|| random.usize(0..500)),
            reversed: random.u8(..6) == 0,
            slide: (random.u8(..4) == 0).then(|| (random.usize(..2), random.usize(1..4))),
        };
        carriers.insert(0, carrier);
    }
    carriers
}

#[allow(clippy::reversed_empty_ranges, reason = "the position is a constant only on the host")]
#[cube(launch, address_type = "dynamic")]
fn list_reaches(axis: &AxisMap, words: &mut [u32]) {
    if ABSOLUTE_POS == 0 {
        words[0] = axis.extent as u32;
    }
    if ABSOLUTE_POS < axis.extent {
        // Coordinates below the step are divided into digits, and the others are reached by carrying.
        let mut cursor = axis.cursor(ABSOLUTE_POS % 37, 37usize);
        for _ in 0..ABSOLUTE_POS / 37 {
            axis.advance(&mut cursor);
        }
        let displacement = axis.displacement_at(&cursor, 2usize);
        words[3 * ABSOLUTE_POS + 1] = displacement.offset as u32;
        words[3 * ABSOLUTE_POS + 2] = displacement.positions[0] as u32;
        words[3 * ABSOLUTE_POS + 3] = displacement.positions[1] as u32;
    }
}

#[test]
fn extents_and_offsets_on_the_device_match_the_model() {
    let client = client();
    let wide = Hardware::of(client.properties()).wide_addresses;
    for seed in 0..120 {
        let carriers = random_carriers(&mut fastrand::Rng::with_seed(seed));
        let (axis, expected) = (Axis::new(carriers.clone()), model(&carriers));
        assert_eq!(axis.extent(), expected.len(), "{carriers:?}");
        assert_eq!(Some(axis.last_offset() as u32), expected.iter().map(|it| it[0]).max(), "{carriers:?}");

        let len = 1 + 3 * expected.len();
        let words = client.create_from_slice(u32::as_bytes(&vec![u32::MAX; len]));
        list_reaches::launch(
            &client,
            CubeCount::new_1d(expected.len().div_ceil(64) as u32),
            CubeDim::new_1d(64),
            if wide && seed % 4 == 0 { AddressType::U64 } else { AddressType::U32 },
            axis.argument(),
            // SAFETY: the length is the one just allocated.
            unsafe { BufferArg::from_raw_parts(words.clone(), len) },
        );
        let words = u32::from_bytes(&client.read_one(words).unwrap()).to_vec();
        assert_eq!((words[0] as usize, &words[1..len]), (expected.len(), expected.as_flattened()), "{carriers:?}");
    }
}

#[test]
fn only_carriers_that_continue_each_other_become_one() {
    assert_eq!(Axis::new([(2, 100), (1, 7), (3, 8)]).stride(), None);
    assert_eq!(Axis::new([(2, 24), (3, 8)]), Axis::new([(6, 8)]));
}
