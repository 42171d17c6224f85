use cubecl::ir::features::{AtomicUsage, Tma, TypeUsage};
use cubecl::prelude::*;

use super::{Refusal, Space};
use crate::tile::layout::Element;

/// Bytes in the widest load that devices issue.
const LINE_BYTES: usize = 16;
/// Stands in where an API reports no multiprocessor count. Too many costs a few spare splits,
/// whereas too few would leave a large card idle.
const ASSUMED_MULTIPROCESSORS: usize = 96;

/// What executes a plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Gpu,
    /// The SIMD lanes of a host core, as under software Vulkan.
    Cpu,
}

/// All that planning knows of a device, so that planning needs no client.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub name: String,
    pub class: Class,
    pub processors: usize,
    pub plane: usize,
    pub max_units: usize,
    pub shared_bytes: usize,
    pub max_grid: [usize; 3],
    pub max_buffer_bytes: usize,
    pub max_vector: usize,
    /// The most elements that 32-bit indices reach, with room for a tile's overhang.
    pub narrow_range: usize,
    pub wide_addresses: bool,
    /// The most f32 lanes that one atomic add takes; 0 without float atomics.
    pub atomic_lanes: usize,
    pub device_scope: bool,
    pub tma: bool,
    pub elements: Vec<Element>,
    /// The `[m, n, k]` of each type's matrix instruction with f32 sums.
    pub fragments: Vec<(Element, [usize; 3])>,
    /// Fragments are addressed by plane, which takes knowing the plane's width when compiling.
    pub fixed_plane: bool,
}

impl Hardware {
    pub fn of(properties: &DeviceProperties) -> Self {
        let (hardware, features) = (&properties.hardware, &properties.features);
        let name = properties.identity.name.clone();
        let software = properties.identity.physical.is_none() && !cfg!(target_family = "wasm");
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let adds = |lanes: &usize| {
            let atomic = Type::atomic(Element::F32.stored().with_vector_size(*lanes));
            features.atomic_type_usage(atomic).contains(AtomicUsage::Add)
        };
        let stores = |element: &Element| features.type_usage(element.stored()).contains(TypeUsage::Buffer);
        let fragment = |element: Element| {
            let input = element.in_fragments();
            (features.matmul.cmma.iter())
                .filter(|it| it.a_type == input && it.b_type == input && it.cd_type == Element::F32.stored())
                .max_by_key(|it| (it.m.min(it.n), it.k))
                .map(|it| (element, [it.m, it.n, it.k].map(|extent| extent as usize)))
        };
        let (x, y, z) = hardware.max_cube_count;
        Self {
            name,
            class: if software { Class::Cpu } else { Class::Gpu },
            processors: match hardware.num_streaming_multiprocessors {
                Some(count) => count as usize,
                None if software => cores(),
                None => ASSUMED_MULTIPROCESSORS,
            },
            plane: hardware.plane_size_max.clamp(1, 64) as usize,
            max_units: hardware.max_units_per_cube.min(hardware.max_cube_dim.0) as usize,
            shared_bytes: hardware.max_shared_memory_size,
            max_grid: [x, y, z].map(|side| side as usize),
            max_buffer_bytes: properties.memory.max_page_size as usize,
            max_vector: hardware.max_vector_size,
            narrow_range: i32::MAX as usize,
            wide_addresses: features.supports_address(AddressType::U64),
            atomic_lanes: [4, 2, 1].into_iter().find(adds).unwrap_or(0),
            device_scope: features.device_memory_scope,
            tma: features.tma.contains(Tma::Base),
            elements: Element::ALL.into_iter().filter(stores).collect(),
            fragments: Element::ALL.into_iter().filter_map(fragment).collect(),
            fixed_plane: hardware.plane_size_min == hardware.plane_size_max,
        }
    }

    /// The most elements in one load.
    pub fn line(&self, element: Element) -> usize {
        (LINE_BYTES / element.bytes()).min(self.max_vector)
    }

    /// The matrix instruction that tile kernels can use for `element`.
    pub fn fragment(&self, element: Element) -> Option<[usize; 3]> {
        let found = self.fragments.iter().find(|(input, _)| *input == element);
        found.filter(|_| self.fixed_plane).map(|(_, shape)| *shape)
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
