use cubecl::prelude::*;

use super::{CodeLine, HighBits, Loader, Quantized, Ring, Scale, Stage, Start, Step, moved, place};
use crate::tile::ptx::{Address, TF32_ROUNDING};

/// A line's scales are prefetched with it if it has no more than this many.
const PREFETCHED_SCALES: usize = 2;

/// Register prefetch of a quantized operand. Codes wait in registers, and become values on their way into the stage.
#[derive(CubeType)]
pub struct DequantizingLoader {
    batch: usize,
    free: usize,
    /// Each line's coordinates in a step.
    corners: Sequence<(usize, usize)>,
    origins: Sequence<usize>,
    in_flight: Array<CodeLine>,
    high_bits: Array<HighBits>,
    scales: Array<Scale>,
    #[cube(comptime)]
    sharing: usize,
}

#[cube]
impl DequantizingLoader {
    /// How far the `nth` scale of a line lies from its first code, on the free axis and on `k`.
    fn offsets(&self, input: &Quantized, #[comptime] nth: usize) -> comptime_type!((usize, usize)) {
        comptime![if input.shape.along_k { (0, nth * self.sharing) } else { (nth * self.sharing, 0) }]
    }

    /// Where that scale's row of scales starts, and its term.
    fn scale_of(
        &self,
        input: &Quantized,
        step: &Step,
        #[comptime] copy: usize,
        #[comptime] nth: usize,
    ) -> (usize, usize) {
        let (corner, offsets) = (self.corners.index(copy), self.offsets(input, nth));
        let origin = input.scales.origin(self.batch, self.free + corner.0 + comptime![offsets.0]);
        (origin, step.k + corner.1 + comptime![offsets.1])
    }

    fn stored_scale(&self, input: &Quantized, step: &Step, #[comptime] copy: usize, #[comptime] nth: usize) -> Scale {
        let (origin, k) = self.scale_of(input, step, copy, nth);
        input.scales.stored(origin, k, step.edge)
    }
}

#[cube]
impl<S: Numeric, V: Size> Loader<Quantized, S, V> for DequantizingLoader {
    fn new(input: &Quantized, _stage: &Stage<S, V>, start: &Start, #[comptime] ring: Ring) -> Self {
        let (shape, codes) = (comptime![input.shape], input.codes());
        let lines = comptime![shape.rows * shape.columns / codes];
        let copies = comptime![lines.div_ceil(ring.units)];
        let (mut corners, mut origins) = (Sequence::new(), Sequence::new());
        #[unroll]
        for copy in 0..copies {
            // Spare units copy the last line again, which is harmless and needs no branch.
            let first = min(UNIT_POS as usize % ring.units + copy * ring.units, lines - 1) * codes;
            let (row, column) = (first / shape.columns, first % shape.columns);
            let corner = if shape.along_k { (row, column) } else { (column, row) };
            origins.push(input.origin(start.batch, start.free + corner.0));
            corners.push(corner);
        }
        let sharing = comptime![input.scheme.sharing(shape.along_k, codes)];
        let (in_flight, scales) = (Array::new(copies), Array::new(comptime![copies * PREFETCHED_SCALES]));
        let high_bits = Array::new(copies);
        DequantizingLoader {
            batch: start.batch,
            free: start.free,
            corners,
            origins,
            in_flight,
            high_bits,
            scales,
            sharing,
        }
    }

    fn issue(loader: &mut Self, input: &Quantized, _stage: &mut Stage<S, V>, step: &Step) {
        let codes = input.codes();
        let scales = comptime![codes / loader.sharing];
        #[unroll]
        for copy in 0..loader.origins.len() {
            let k = step.k + loader.corners.index(copy).1;
            loader.in_flight[copy] = input.line(loader.origins[copy], k, step.edge);
            loader.high_bits[copy] = input.high_bits(loader.origins[copy], k, step.edge);
            #[unroll]
            for nth in 0..comptime![if scales <= PREFETCHED_SCALES { scales } else { 0 }] {
                loader.scales[comptime![copy * PREFETCHED_SCALES + nth]] = loader.stored_scale(input, step, copy, nth);
            }
        }
    }

    fn commit(loader: &mut Self, input: &Quantized, stage: &mut Stage<S, V>, step: &Step) {
        let (shape, codes) = (comptime![stage.shape], input.codes());
        #[unroll]
        for copy in 0..loader.origins.len() {
            let (corner, mut scales) = (loader.corners.index(copy), Sequence::<f32>::new());
            let mut offsets = Sequence::<f32>::new();
            #[unroll]
            for nth in 0..comptime![codes / loader.sharing] {
                let stored = if comptime![codes / loader.sharing <= PREFETCHED_SCALES] {
                    loader.scales[comptime![copy * PREFETCHED_SCALES + nth]]
                } else {
                    loader.stored_scale(input, step, copy, nth)
                };
                let (origin, k) = loader.scale_of(input, step, copy, nth);
                let place = input.scales.place(origin, k, step.edge);
                // A line lies wholly before the end of `k`, or wholly past it.
                let (scale, offset) = input.scales.affine(stored, place, step.k + corner.1, step.edge);
                scales.push(if comptime![shape.is_rounded] { scale * TF32_ROUNDING } else { scale });
                offsets.push(if comptime![shape.is_rounded] { offset * TF32_ROUNDING } else { offset });
            }
            #[unroll]
            for first in range_stepped(0usize, codes, shape.width) {
                let mut values = Vector::<f32, V>::empty();
                #[unroll]
                for lane in 0..shape.width {
                    let nth = comptime![first + lane];
                    let code = input.value(loader.in_flight[copy], loader.high_bits[copy], nth);
                    let (scale, offset) =
                        (scales[comptime![nth / loader.sharing]], offsets[comptime![nth / loader.sharing]]);
                    values.insert(
                        lane,
                        if comptime![input.scheme.has_minima()] { fma(code, scale, offset) } else { code * scale },
                    );
                }
                let ahead = comptime![if shape.along_k { (0, first) } else { (first, 0) }];
                let at = if comptime![shape.pitch.is_power_of_two()] {
                    moved(
                        place(corner.0, corner.1, shape),
                        comptime![ahead.0].runtime(),
                        comptime![ahead.1].runtime(),
                        shape,
                    )
                } else {
                    Address::of(place(corner.0 + comptime![ahead.0], corner.1 + comptime![ahead.1], shape))
                };
                stage.memory.set_line(at.in_slot(stage.writing()), Vector::cast_from(values));
            }
        }
    }

    fn wait(_loader: &mut Self, _input: &Quantized, _stage: &mut Stage<S, V>, #[comptime] _followers: usize) {}
}
