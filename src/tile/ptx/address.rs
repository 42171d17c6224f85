use cubecl::intrinsic;
use cubecl::ir::dialect::general::ReinterpretCastOp;
use cubecl::ir::pliron::r#type::Typed;
use cubecl::ir::types::{PointerType, RuntimeArrayType};
use cubecl::prelude::*;

/// A place in shared memory, as the three terms that an NVIDIA load or store adds for free. The first and the last
/// count the items that are loaded.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Address {
    /// A unit's own, and the same in every step.
    pub own: usize,
    /// The same for all units.
    pub slot_bytes: usize,
    /// Known when the kernel compiles.
    pub constant: usize,
}

#[cube]
impl Address {
    pub fn of(index: usize) -> Address {
        Address { own: index, slot_bytes: 0usize, constant: 0usize }
    }

    pub fn in_slot(self, slot_bytes: usize) -> Address {
        Address { own: self.own, slot_bytes, constant: self.constant }
    }

    pub fn index(&self, #[comptime] item_bytes: usize) -> usize {
        self.own + self.slot_bytes / item_bytes + self.constant
    }
}

/// `slice` after `count` values of type `Unit`, by moving the pointer. CubeCL would add offsets in 32 bits first, and
/// since that sum may wrap, a compiler could neither hoist one of them from a loop nor fold a constant into a load.
/// Only CUDA has such pointers.
#[cube]
#[allow(unused_variables, reason = "the body exists only when the kernel expands")]
#[allow(clippy::extra_unused_type_parameters, reason = "only its expansion uses `Unit`")]
pub fn skip<T: CubePrimitive, Unit: CubePrimitive>(slice: &[T], count: usize) -> &[T] {
    intrinsic!(|scope| {
        let cast = |pointer, kind| scope.register_with_result(&ReinterpretCastOp::new(scope.ctx_mut(), kind, pointer));
        let (len, own_kind) = (slice.__extract_length(scope), slice.__extract_list(scope).get_type(scope.ctx()));
        let space = own_kind.deref(scope.ctx()).downcast_ref::<PointerType>().expect("a slice points").address_space;
        let units = RuntimeArrayType::get(scope.ctx(), Unit::__expand_as_type(scope));
        // SAFETY: both pointers are to expansions, which live as long as the scope.
        let first = unsafe { *slice.__expand_as_ptr_unchecked_method(scope) }.value(scope);
        let units = cast(first, PointerType::get(scope.ctx(), units.into(), space).into());
        let tail = cubecl::frontend::from_raw_parts::<Unit>(scope, units, count, len);
        // SAFETY: as above.
        let moved = cast(unsafe { *tail.__expand_as_ptr_unchecked_method(scope) }.value(scope), own_kind);
        scope.create_kernel_ref(cubecl::frontend::from_raw_parts::<T>(scope, moved, 0usize.into(), len))
    })
}

/// `offset`, from a shuffle. NVRTC would otherwise save a register by working it out again in every step.
#[cube]
pub fn pinned(offset: usize) -> usize {
    plane_shuffle_xor(offset, 0u32)
}

/// The address that an instruction on shared memory takes for the start of `slice`.
#[cube]
pub fn shared_address<T: CubePrimitive>(slice: &[T]) -> u32 {
    // SAFETY: nothing is read through it here.
    let pointer = unsafe { slice.as_ptr_unchecked() };
    let address: u32;
    gpu_asm!(
        "{{ .reg .u64 wide; cvta.to.shared.u64 wide, {pointer}; cvt.u32.u64 {address}, wide; }}",
        address = out(_) address, pointer = mem_inout(_) pointer, options(explicit_mem)
    );
    address
}
