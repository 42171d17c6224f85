use cubecl::ir::features::{AtomicUsage, MmaConfig, Plane, Tma, TypeUsage};
use cubecl::ir::{FloatKind, OpaqueType, UIntKind};
use cubecl::prelude::*;
use cubecl::quant::scheme::ScaleDtype;

use super::{Instruction, Refusal, Space, Vendor};
use crate::tile::layout::Element;

/// WebGPU has no matrix instructions and no asynchronous copies. Kernels ask this first, so that a page carries no code
/// for them.
pub const IS_NATIVE: bool = !cfg!(target_family = "wasm");
/// Bytes in the widest load that devices issue.
pub const LINE_BYTES: usize = 16;
/// Stands in where an API reports no multiprocessor count and no probe may run. Too many costs a few spare splits,
/// whereas too few would leave a large card idle.
const ASSUMED_MULTIPROCESSORS: usize = 96;

/// Enough for any kernel with each operand bound twice.
const PLENTY_OF_BINDINGS: usize = 16;

/// What executes a plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Gpu,
    /// The SIMD lanes of a host core, as under software Vulkan.
    Cpu,
    /// A host thread, as in CubeCL's CPU runtime, where cubes run one after another. No cost model describes it.
    Threads,
}

impl Class {
    pub fn of(properties: &DeviceProperties) -> Self {
        match (properties.hardware.num_cpu_cores, &properties.identity.physical) {
            (Some(_), _) => Self::Threads,
            (_, None) => Self::Cpu,
            _ => Self::Gpu,
        }
    }
}

/// All that planning knows of a device, so that planning needs no client.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    pub name: String,
    pub class: Class,
    pub processors: usize,
    /// Otherwise that number is assumed, and a probe can do better.
    pub counts_processors: bool,
    /// The registers that a unit's sums and loads may take without a spill.
    pub registers: usize,
    /// Whether each unit holds a whole row of an operand's fragment, however wide the plane is, as on RDNA3.
    pub repeats_fragments: bool,
    /// A processor's half-precision multiply-adds in a cycle, by matrix instructions.
    pub matrix_rate: usize,
    /// Units in the widest plane.
    pub plane: usize,
    pub max_units: usize,
    pub shared_bytes: usize,
    pub max_grid: [usize; 3],
    pub max_buffer_bytes: usize,
    /// The buffers that a kernel may bind, besides the one for its scalars.
    pub max_bindings: usize,
    pub max_vector: usize,
    /// The most elements that 32-bit indices reach, with room for a tile's overhang.
    pub narrow_range: usize,
    pub wide_addresses: bool,
    /// The most f32 lanes that one atomic add takes; 0 without float atomics.
    pub atomic_lanes: usize,
    /// Whether each atomic also orders memory, and so waits for the one before it.
    pub ordered_atomics: bool,
    pub device_scope: bool,
    /// Whether CubeCL's C++ compiler for CUDA serves it, and not the LLVM one. Only that one takes inline PTX.
    pub cuda_cpp: bool,
    pub copy_async: bool,
    pub tma: bool,
    pub elements: Vec<Element>,
    pub stores_bytes: bool,
    /// The `[m, n, k]` of each type's opaque fragments with f32 sums.
    pub fragments: Vec<(Element, [usize; 3])>,
    /// Whether fragments take f32 as tf32, and not as it is.
    pub tf32: bool,
    /// The types that `mma.sync` takes, in the shape of [`mma_shape`].
    pub mma: Vec<Element>,
    /// Whether those types also have `wgmma`, which only Hopper has.
    pub wgmma: bool,
    /// Whether those instructions take FP8 too, as they do from Ada on. Kernels need inline PTX for it.
    pub fp8: bool,
    /// Otherwise the driver chooses each kernel's plane width.
    pub fixed_plane: bool,
    /// Whether a plane can meet without the rest of its cube.
    pub plane_sync: bool,
    /// This many neighbouring units are sure to share a plane, and so can trade values by shuffles.
    pub shuffle_width: usize,
}

/// The `[m, n, k]` of `mma.sync`: 32 bytes of each row and column.
pub fn mma_shape(element: Element) -> [usize; 3] {
    [16, 8, 32 / element.bytes()]
}

impl Hardware {
    pub fn of(properties: &DeviceProperties) -> Self {
        let (hardware, features) = (&properties.hardware, &properties.features);
        let name = properties.identity.name.clone();
        let class = Class::of(properties);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let adds = |lanes: &usize| {
            let atomic = Type::atomic(Element::F32.stored().with_vector_size(*lanes));
            features.atomic_type_usage(atomic).contains(AtomicUsage::Add)
        };
        let stores = |element: &Element| features.type_usage(element.stored()).contains(TypeUsage::Buffer);
        let tf32 = features.matmul.cmma.iter().all(|it| it.a_type != Element::F32.stored());
        let vendor = Vendor::of(&properties.identity, hardware.plane_size_min);
        // Its planes are 32 units wide, whatever range wgpu reports.
        let is_apple = vendor == Vendor::Apple;
        let fragment = |element: Element| {
            let input = if tf32 { element.in_fragments() } else { element.stored() };
            (features.matmul.cmma.iter())
                .filter(|it| it.a_type == input && it.b_type == input && it.cd_type == Element::F32.stored())
                .max_by_key(|it| (it.m.min(it.n), it.k))
                .map(|it| (element, [it.m, it.n, it.k].map(|extent| extent as usize)))
        };
        let has_mma = |element: &Element| {
            let (input, [m, n, k]) = (element.in_fragments(), mma_shape(*element).map(|extent| extent as u32));
            let config = MmaConfig { a_type: input, b_type: input, cd_type: Element::F32.stored(), m, n, k };
            features.matmul.mma.contains(&config) && !features.matmul.ldmatrix.is_empty()
        };
        let cuda_cpp =
            properties.identity.fingerprint.starts_with("ptx") && features.types.opaque.contains(&OpaqueType::Barrier);
        // Only the crate's own CUDA features bring the operation that gives a tensor map's address.
        let tma = cfg!(any(feature = "cuda", test)) && features.tma.contains(Tma::Base);
        let (x, y, z) = hardware.max_cube_count;
        Self {
            name,
            class,
            processors: match (hardware.num_streaming_multiprocessors, class) {
                (Some(count), _) => count as usize,
                (None, Class::Gpu) => ASSUMED_MULTIPROCESSORS,
                (None, Class::Cpu) => cores(),
                (None, Class::Threads) => 1,
            },
            counts_processors: hardware.num_streaming_multiprocessors.is_some() || class != Class::Gpu,
            registers: vendor.registers(),
            repeats_fragments: vendor == Vendor::LaterAmd,
            matrix_rate: vendor.matrix_rate(),
            plane: if is_apple { 32 } else { hardware.plane_size_max.clamp(1, 64) as usize },
            max_units: hardware.max_units_per_cube.min(hardware.max_cube_dim.0) as usize,
            shared_bytes: hardware.max_shared_memory_size,
            max_grid: [x, y, z].map(|side| side as usize),
            // With 32-bit addresses, a size that saturates must still be past the limit.
            max_buffer_bytes: properties.memory.max_page_size.min(isize::MAX as u64) as usize,
            // Metal itself has wgpu bind the buffers' lengths too.
            max_bindings: hardware.max_bindings as usize - usize::from(is_apple && IS_NATIVE),
            max_vector: hardware.max_vector_size,
            narrow_range: i32::MAX as usize,
            wide_addresses: features.supports_address(AddressType::U64),
            atomic_lanes: [4, 2, 1].into_iter().find(adds).unwrap_or(0),
            // wgpu's fingerprint names SPIR-V under every compiler.
            ordered_atomics: properties.identity.fingerprint.starts_with("spirv") && !is_apple,
            device_scope: features.device_memory_scope,
            cuda_cpp,
            copy_async: features.copy_async,
            tma,
            elements: Element::ALL.into_iter().filter(stores).collect(),
            stores_bytes: features.type_usage(ElemType::UInt(UIntKind::U8)).contains(TypeUsage::Buffer),
            fragments: Element::ALL.into_iter().filter_map(fragment).filter(|_| IS_NATIVE).collect(),
            tf32,
            mma: Element::ALL.into_iter().filter(has_mma).collect(),
            wgmma: tma && properties.identity.fingerprint == "ptx_sm90",
            fp8: cuda_cpp && features.matmul.mma.iter().any(|it| it.a_type == ElemType::Float(FloatKind::E4M3)),
            fixed_plane: hardware.plane_size_min == hardware.plane_size_max || is_apple,
            plane_sync: features.plane.contains(Plane::Sync),
            // CubeCL names no plane operations for a CPU's Vulkan driver, though the driver has them.
            shuffle_width: match features.plane.contains(Plane::Ops) || features.plane.contains(Plane::Sync) {
                true if is_apple => 32,
                true => hardware.plane_size_min.clamp(1, 32) as usize,
                false => 1,
            },
        }
    }

    /// The same device with no matrix instruction.
    pub fn without_fragments(self) -> Self {
        Self { fragments: Vec::new(), mma: Vec::new(), ..self }
    }

    /// Whether lines of this width are loaded as words of two elements. A CPU's driver gathers each element of a vector
    /// by itself, whatever its size. That binds the buffer a second time.
    pub fn loads_pairs(&self, element: Element, width: usize) -> bool {
        self.class == Class::Cpu && element == Element::F16 && width > 1 && self.max_bindings >= PLENTY_OF_BINDINGS
    }

    pub fn stores_scales(&self, scale: ScaleDtype) -> bool {
        match scale {
            ScaleDtype::F32 => true,
            ScaleDtype::F16 => self.elements.contains(&Element::F16),
            ScaleDtype::BF16 => self.elements.contains(&Element::Bf16),
            ScaleDtype::UE8M0 | ScaleDtype::UE4M3 => self.stores_bytes,
        }
    }

    /// Units in a cube of the kernels that treat each line alike.
    pub fn flat_units(&self) -> usize {
        1 << self.max_units.min(256).ilog2()
    }

    /// The most elements in one load.
    pub fn line(&self, element: Element) -> usize {
        (LINE_BYTES / element.bytes()).min(self.max_vector)
    }

    /// The `[m, n, k]` in which a plane multiplies `element` with `instruction`, if it can.
    pub fn fragment(&self, instruction: Instruction, element: Element) -> Option<[usize; 3]> {
        match instruction {
            Instruction::Fma => None,
            Instruction::Matrix => self.fragments.iter().find(|it| it.0 == element).map(|it| it.1),
            Instruction::Mma => self.mma.contains(&element).then(|| mma_shape(element)),
            Instruction::Wgmma => self.fragment(Instruction::Mma, element).filter(|_| self.wgmma),
        }
    }

    /// The best one that a single plane issues for `element`, with its shape.
    pub fn matrix_instruction(&self, element: Element) -> Option<(Instruction, [usize; 3])> {
        [Instruction::Mma, Instruction::Matrix].into_iter().find_map(|it| Some((it, self.fragment(it, element)?)))
    }

    /// The narrowest index type that reaches `elements`.
    pub fn address_type(&self, elements: usize) -> Result<AddressType, Refusal> {
        if elements > self.narrow_range && self.wide_addresses {
            return Ok(AddressType::U64);
        }
        Refusal::unless_within("elements in one index range", elements, self.narrow_range)?;
        Ok(AddressType::U32)
    }

    /// Whether a problem is within reach of any plan.
    pub fn check_space(&self, space: &Space, element: Element) -> Result<(), Refusal> {
        Refusal::unless_within("elements along K", space.k, i32::MAX as usize)?;
        let result = space.cells().saturating_mul(element.bytes());
        Refusal::unless_within("bytes in the result", result, self.max_buffer_bytes)?;
        self.address_type(space.cells()).map(drop)
    }
}
