//! Tensor maps: the rules that they must keep, and the rows of global memory that a box covers.

use super::{CHUNK, Fallible, Fault};
use crate::finding::Kind;
use crate::number::Format;
use crate::ptx::Type;

const MOST_RANK: usize = 5;
/// Tells a map from other bytes.
const SIGNATURE: u32 = u32::from_le_bytes(*b"TMAP");

/// The types of `CUtensorMapDataType`, in its order.
const ELEMENTS: [Type; 13] = [
    Type::Unsigned(8),
    Type::Unsigned(16),
    Type::U32,
    Type::Signed(32),
    Type::U64,
    Type::Signed(64),
    Type::Float(Format::F16),
    Type::F32,
    Type::Float(Format::F64),
    Type::Float(Format::BF16),
    Type::F32,
    Type::Float(Format::TF32),
    Type::Float(Format::TF32),
];

/// The arguments of `cuTensorMapEncode*`. Each list starts at the innermost dimension.
pub struct TensorMapRequest<'a> {
    pub element: u32,
    pub address: u64,
    pub extents: &'a [u64],
    /// In bytes, for all dimensions but the innermost.
    pub strides: &'a [u64],
    pub steps: &'a [u32],
    pub traversal: Traversal<'a>,
    pub swizzle: u32,
    pub fills_with_nan: bool,
}

pub enum Traversal<'a> {
    Tiled(&'a [u32]),
    Im2col(Im2col<'a>),
}

pub struct Im2col<'a> {
    pub lower_corner: &'a [i32],
    pub upper_corner: &'a [i32],
    pub channels: u32,
    pub pixels: u32,
}

/// This lies in the 128 opaque bytes of a `CUtensorMap`, so any bits must be valid for each field.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TensorMap {
    address: u64,
    strides: [u64; MOST_RANK - 1],
    signature: u32,
    last_indices: [u32; MOST_RANK],
    /// For im2col, these are the channels and then the pixels.
    box_extents: [u16; MOST_RANK],
    lower_corner: [i16; MOST_RANK - 2],
    upper_corner: [i16; MOST_RANK - 2],
    steps: [u8; MOST_RANK],
    rank: u8,
    element: u8,
    swizzle: u8,
    fills_with_nan: u8,
    is_im2col: u8,
}

const _: () = assert!(size_of::<TensorMap>() <= TensorMap::BYTES);

fn require(holds: bool, rule: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(rule) }
}

fn padded<T: Copy, U: Copy + Default, const N: usize>(items: &[T], convert: impl Fn(T) -> U) -> [U; N] {
    std::array::from_fn(|index| items.get(index).map_or_else(U::default, |&item| convert(item)))
}

impl TensorMap {
    pub const BYTES: usize = 128;
    pub const ALIGNMENT: usize = 64;
    pub const RANKS: std::ops::RangeInclusive<usize> = 1..=MOST_RANK;

    /// The error is the rule that the request breaks.
    pub fn new(request: &TensorMapRequest<'_>) -> Result<Self, &'static str> {
        let TensorMapRequest { element, address, extents, strides, steps, swizzle, fills_with_nan, .. } = *request;
        let ty = ELEMENTS.get(element as usize).ok_or("the type of element is unknown")?;
        require(address.is_multiple_of(16), "the address must be a multiple of 16")?;
        require(extents.iter().all(|extent| (1..=1 << 32).contains(extent)), "extents must be from 1 to 2^32")?;
        require(strides.iter().all(|stride| stride.is_multiple_of(16)), "strides must be multiples of 16 bytes")?;
        require(strides.iter().all(|&stride| stride < 1 << 40), "strides must be under 2^40 bytes")?;
        require(steps.iter().all(|step| (1..=8).contains(step)), "element strides must be from 1 to 8")?;
        require(swizzle <= 3, "the swizzle is unknown")?;
        require(!fills_with_nan || ty.floats().is_some(), "only floats can be filled with NaN")?;

        let mut map = Self {
            address,
            strides: padded(strides, |stride| stride),
            signature: SIGNATURE,
            last_indices: padded(extents, |extent| (extent - 1) as u32),
            steps: padded(steps, |step| step as u8),
            rank: extents.len() as u8,
            element: element as u8,
            swizzle: swizzle as u8,
            fills_with_nan: fills_with_nan.into(),
            ..Self::default()
        };
        match &request.traversal {
            Traversal::Tiled(extents) => {
                require(extents.iter().all(|it| (1..=256).contains(it)), "a box's extents must be from 1 to 256")?;
                map.box_extents = padded(extents, |extent| extent as u16);
            }
            Traversal::Im2col(im2col) => map.set_im2col(im2col)?,
        }
        require(map.row_bytes().is_multiple_of(CHUNK), "a box's rows must be multiples of 16 bytes")?;
        require(swizzle == 0 || map.row_bytes() <= map.swizzle_span(), "a box's rows must lie within the swizzle")?;
        Ok(map)
    }

    fn set_im2col(&mut self, im2col: &Im2col<'_>) -> Result<(), &'static str> {
        let Im2col { lower_corner, upper_corner, channels, pixels } = *im2col;
        let reach = match self.rank {
            3 => 1 << 15,
            4 => 1 << 7,
            5 => 1 << 4,
            _ => return Err("im2col needs a rank from 3 to 5"),
        };
        let mut corners = lower_corner.iter().chain(upper_corner);
        require(corners.all(|offset| (-reach..reach).contains(offset)), "a corner is too far out for the rank")?;
        require((1..=256).contains(&channels), "a pixel must have from 1 to 256 channels")?;
        require((1..=1024).contains(&pixels), "a column must have from 1 to 1024 pixels")?;
        self.is_im2col = 1;
        self.box_extents = padded(&[channels, pixels], |extent| extent as u16);
        self.lower_corner = padded(lower_corner, |offset| offset as i16);
        self.upper_corner = padded(upper_corner, |offset| offset as i16);
        Ok(())
    }

    /// The map in `bytes`, which must be of the rank and the mode that an instruction names.
    pub fn read(bytes: &[u8], rank: usize, is_im2col: bool) -> Fallible<Self> {
        // SAFETY: the slice has the map's size, and any bits are valid for its fields.
        let map = unsafe { bytes[..size_of::<Self>()].as_ptr().cast::<Self>().read_unaligned() };
        if map.signature != SIGNATURE || usize::from(map.rank) != rank || map.is_im2col != u8::from(is_im2col) {
            let detail = format!("the operand is no tensor map of rank {rank} in the instruction's mode");
            return Err(Fault::new(Kind::IllegalInstruction, detail));
        }
        if map.swizzle != 0 && map.row_bytes() != map.swizzle_span() {
            return Err(Fault::new(Kind::Unsupported, "rows that are narrower than their swizzle are not modelled"));
        }
        Ok(map)
    }

    pub fn element(&self) -> Type {
        ELEMENTS[usize::from(self.element)]
    }

    pub fn row_bytes(&self) -> usize {
        usize::from(self.box_extents[0]) * self.element().bytes()
    }

    pub fn swizzle_span(&self) -> usize {
        CHUNK << self.swizzle
    }

    /// What a load gives for a chunk outside the tensor.
    pub fn filler(&self) -> [u8; CHUNK] {
        // These bytes are a NaN in every format that a map can have.
        std::array::from_fn(|index| if self.fills_with_nan == 0 { 0 } else { [0xf7, 0x7f][index % 2] })
    }

    /// The address of a chunk of a row and how many of its bytes lie within the tensor, if any do.
    pub fn chunk(&self, row: &[i64; MOST_RANK], byte: usize) -> Option<(u64, usize)> {
        let size = self.element().bytes() as i64;
        let start = row[0] * size + byte as i64;
        let available = (i64::from(self.last_indices[0]) + 1) * size - start;
        let mut address = self.address.wrapping_add_signed(start);
        for ((&index, &last), stride) in row.iter().zip(&self.last_indices).skip(1).zip(self.strides) {
            address = address.wrapping_add(u64::from(u32::try_from(index).ok().filter(|&it| it <= last)?) * stride);
        }
        (start >= 0 && available > 0).then(|| (address, CHUNK.min(available as usize)))
    }

    /// The coordinates of the first element of each row of a box. `offsets` choose im2col's tap of the filter.
    pub fn rows(&self, corner: &[i64], offsets: &[i64]) -> Vec<[i64; MOST_RANK]> {
        let corner = padded(corner, |index| index);
        if self.is_im2col == 0 { self.tiled_rows(corner) } else { self.im2col_rows(corner, offsets) }
    }

    fn tiled_rows(&self, corner: [i64; MOST_RANK]) -> Vec<[i64; MOST_RANK]> {
        let mut rows = vec![corner];
        for axis in 1..usize::from(self.rank) {
            let inner = std::mem::take(&mut rows);
            for distance in (0..self.box_extents[axis]).step_by(self.steps[axis].into()) {
                rows.extend(inner.iter().copied().map(|mut row| {
                    row[axis] += i64::from(distance);
                    row
                }));
            }
        }
        rows
    }

    /// The pixels run through the bounding box of one image, and then through that of the next.
    fn im2col_rows(&self, mut pixel: [i64; MOST_RANK], offsets: &[i64]) -> Vec<[i64; MOST_RANK]> {
        let batch_axis = usize::from(self.rank) - 1;
        let mut rows = Vec::new();
        for _ in 0..self.box_extents[1] {
            let mut row = pixel;
            row[1..].iter_mut().zip(offsets).for_each(|(index, offset)| *index += offset);
            rows.push(row);
            let wraps_everywhere = (1..batch_axis).all(|axis| {
                pixel[axis] += i64::from(self.steps[axis]);
                let wraps = pixel[axis] > i64::from(self.last_indices[axis]) + i64::from(self.upper_corner[axis - 1]);
                if wraps {
                    pixel[axis] = self.lower_corner[axis - 1].into();
                }
                wraps
            });
            pixel[batch_axis] += i64::from(wraps_everywhere);
        }
        rows
    }
}
