//! `ldmatrix` and `mma.sync`.
//!
//! The manual places lane `4 g + t` of 32 like this. A word holds two halves that are neighbours along K, or one tf32,
//! so a row of A and a column of B are eight words long.
//!
//! | | its registers |
//! | --- | --- |
//! | A | word `t` of rows `g` and `g + 8`, then word `t + 4` of both |
//! | B | words `t` and `t + 4` of column `g` |
//! | sums | columns `2 t` and `2 t + 1` of row `g`, then of row `g + 8` |

use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::prelude::*;
use half::{bf16, f16};

use super::cpp::generic_to_shared;
use super::{Address, CubeMemory};
use crate::tile::layout::{Element, Fp8};
use crate::tile::plan::{StageShape, mma_shape};

/// Units in a plane that has these instructions.
pub const LANES: usize = 32;

/// Before `mma.sync` drops the last 13 bits of an f32, this factor adds half of what they hold, on average over a
/// binade. The error is then unbiased and under 0.72 of a last place, a tf32 stays as it is, and so do NaN and
/// infinities. A conversion would take three instructions.
pub const TF32_ROUNDING: f32 = 1.0 + 0.72 / 2048.0;

/// Where each lane points a load: in its own vectors, or for `ldmatrix` in elements.
#[cube]
pub trait Addresses: CubeType {
    /// For the load whose first register is the `register`-th of its fragment.
    fn of_lane(addresses: &Self, lane: usize, #[comptime] register: usize) -> Address;
}

/// A lane's `N` registers of each of several fragments of one operand.
#[derive(CubeType)]
pub struct Registers<N: Size> {
    fragments: Array<Vector<u32, N>>,
    #[cube(comptime)]
    count: usize,
}

pub type OfA = Const<4>;
pub type OfB = Const<2>;
pub type Sums = Vector<f32, Const<4>>;

#[cube]
pub fn lane() -> usize {
    UNIT_POS as usize % LANES
}

#[cube]
impl<N: Size> Registers<N> {
    pub fn new(#[comptime] count: usize) -> Self {
        Registers::<N> { fragments: Array::new(count), count }
    }

    pub fn clear(&mut self) {
        #[unroll]
        for nth in 0..self.count {
            self.fragments[nth] = Vector::new(0u32);
        }
    }

    pub fn replace(&mut self, other: &Registers<N>) {
        #[unroll]
        for nth in 0..self.count {
            self.fragments[nth] = other.fragments[nth];
        }
    }

    pub fn set(&mut self, #[comptime] fragment: usize, words: Vector<u32, N>) {
        self.fragments[fragment] = words;
    }

    /// Takes each register as an f32, and multiplies it.
    pub fn scale(&mut self, #[comptime] factor: f32) {
        #[unroll]
        for nth in 0..self.count {
            let scaled = Vector::<f32, N>::reinterpret(self.fragments[nth]) * Vector::new(factor);
            self.fragments[nth] = Vector::reinterpret(scaled);
        }
    }

    /// Fills a fragment of f32 with ordinary loads, each of `W` neighbouring registers.
    pub fn load_words<S: Numeric, V: Size, W: Size, A: Addresses>(
        &mut self,
        fragment: usize,
        memory: &CubeMemory<S, V>,
        at: &A,
    ) {
        let (each, width, mut words) = (N::value().comptime(), W::value().comptime(), Vector::<u32, N>::empty());
        #[unroll]
        for load in 0..comptime![each / width] {
            let loaded = memory.vector::<W>(A::of_lane(at, lane(), comptime![load * width]));
            #[unroll]
            for nth in 0..width {
                words.insert(comptime![load * width + nth], u32::reinterpret(loaded.extract(nth)));
            }
        }
        self.fragments[fragment] = words;
    }

    /// `ldmatrix`: fills `count` fragments from `first` on, each register from eight rows of 16 bytes. Lane `8 i + r`
    /// gives the address of row `r` for register `i`. Lane `4 g + t` gets word `t` of row `g`, or if `transposed`, half
    /// `g` of rows `2 t` and `2 t + 1`.
    pub fn load_matrices<S: Numeric, V: Size, A: Addresses>(
        &mut self,
        first: usize,
        memory: &CubeMemory<S, V>,
        rows: &A,
        #[comptime] count: usize,
        #[comptime] shape: StageShape,
    ) {
        let (each, bytes) = (N::value().comptime(), S::size().comptime());
        let row = memory.elements_from(A::of_lane(rows, lane(), 0usize));
        if comptime![shape.inline_ptx] {
            let size!(All) = comptime![count * each];
            let loaded = ldmatrix_inline::<S, All>(row, comptime![!shape.along_k]);
            #[unroll]
            for nth in 0..count {
                let mut words = Vector::<u32, N>::empty();
                #[unroll]
                for register in 0..each {
                    words.insert(register, loaded.extract(comptime![nth * each + register]));
                }
                self.fragments[first + nth] = words;
            }
        } else {
            let size!(Fragment) = comptime![4 * each / bytes];
            let loaded = ldmatrix::<S, Fragment>(row, count, comptime![!shape.along_k]);
            #[unroll]
            for nth in 0..count {
                self.fragments[first + nth] = Vector::reinterpret(loaded[nth]);
            }
        }
    }
}

#[cube]
fn ldmatrix_inline<S: Numeric, N: Size>(row: &[Vector<S, Const<1>>], #[comptime] transposed: bool) -> Vector<u32, N> {
    // SAFETY: only the instruction reads through it.
    let address = generic_to_shared::<Vector<S, Const<1>>>(unsafe { row.as_ptr_unchecked() });
    let (count, order) = (N::value().comptime(), comptime![if transposed { ".trans" } else { "" }]);
    let loaded: Vector<u32, N>;
    gpu_asm!(
        "ldmatrix.sync.aligned.m8n8.x{count}{order}.shared.b16 {loaded}, [{address}];",
        loaded = out(_) loaded, address = in(_) address, count = const count, order = const order,
        options(explicit_mem, reads_address_space shared)
    );
    loaded
}

/// CubeCL's `load_matrix` gives a vector for each register. This gives `count` of any size, which its C++ compiler
/// need not take apart and put together again.
#[cube]
fn ldmatrix<S: Numeric, N: Size>(
    row: &[Vector<S, Const<1>>],
    #[comptime] count: usize,
    #[comptime] transposed: bool,
) -> Array<Vector<S, N>> {
    let (width, bytes) = (N::value().comptime(), S::size().comptime());
    let mut loaded = Array::<Vector<S, N>>::new(count);
    let any = MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
    let registers = comptime![count * width * bytes / 4];
    any.load_matrix_inplace::<S, N>(row.downcast::<S>(), &mut loaded, MatrixIdent::A, registers, transposed);
    loaded
}

/// `sums` plus the product of fragment `i` of `a` and fragment `j` of `b`, which is from a stage of this `shape`.
#[cube]
pub fn mma_sync(
    sums: Sums,
    a: &Registers<OfA>,
    i: usize,
    b: &Registers<OfB>,
    j: usize,
    #[comptime] shape: StageShape,
) -> Sums {
    let element = comptime![shape.element];
    if comptime![shape.inline_ptx] {
        mma_inline(sums, a.fragments[i], b.fragments[j], comptime![(element, None)])
    } else if comptime![element == Element::F32] {
        mma_in::<tf32, Const<4>, Const<2>>(sums, a.fragments[i], b.fragments[j], element)
    } else if comptime![element == Element::F16] {
        mma_in::<f16, Const<8>, Const<4>>(sums, a.fragments[i], b.fragments[j], element)
    } else {
        mma_in::<bf16, Const<8>, Const<4>>(sums, a.fragments[i], b.fragments[j], element)
    }
}

/// The same where each word holds four FP8 codes.
#[cube]
pub fn mma_sync_fp8(
    sums: Sums,
    a: &Registers<OfA>,
    i: usize,
    b: &Registers<OfB>,
    j: usize,
    #[comptime] fp8: Fp8,
) -> Sums {
    mma_inline(sums, a.fragments[i], b.fragments[j], comptime![(Element::F16, Some(fp8))])
}

/// The terms that one of NVIDIA's matrix instructions takes, and PTX's names for the types of its two operands.
pub(super) fn terms_and_types(element: Element, fp8: Option<Fp8>) -> (usize, String) {
    match (fp8, element, mma_shape(element)[2]) {
        (Some(Fp8(schemes)), _, pairs) => {
            (2 * pairs, schemes.map(|it| format!("{:?}", it.value).to_lowercase()).join("."))
        }
        (None, Element::F32, terms) => (terms, "tf32.tf32".into()),
        (None, half, terms) => (terms, format!("{half}.{half}")),
    }
}

/// No argument may be a mutable variable, whose address `gpu_asm!` would pass.
#[cube]
fn mma_inline(
    sums: Sums,
    a: Vector<u32, OfA>,
    b: Vector<u32, OfB>,
    #[comptime] inputs: (Element, Option<Fp8>),
) -> Sums {
    let (terms, types) =
        (comptime![terms_and_types(inputs.0, inputs.1).0], comptime![terms_and_types(inputs.0, inputs.1).1]);
    let total: Sums;
    gpu_asm!(
        "mma.sync.aligned.m16n8k{terms}.row.col.f32.{types}.f32 {total}, {a}, {b}, {sums};",
        total = out(_) total, a = in(_) a, b = in(_) b, sums = in(_) sums, terms = const terms, types = const types, options(nomem)
    );
    total
}

#[cube]
fn mma_in<F: Scalar, A: Size, B: Size>(
    sums: Sums,
    a: Vector<u32, OfA>,
    b: Vector<u32, OfB>,
    #[comptime] element: Element,
) -> Sums {
    let mut left = Array::<Vector<F, A>>::new(1usize);
    let mut right = Array::<Vector<F, B>>::new(1usize);
    let mut own = Array::<Sums>::new(1usize);
    left[0] = Vector::reinterpret(a);
    right[0] = Vector::reinterpret(b);
    own[0] = sums;
    let instruction = MmaDefinition::<F, F, f32>::new(16usize, 8usize, comptime![mma_shape(element)[2]]);
    instruction.execute_inplace(&left, &right, &mut own);
    own[0]
}
