use std::fmt;

use super::{Hardware, Instruction, Load, Plan};
use crate::tile::layout::Element;

/// An instruction, a loader and a type: what a self-check vouches for, whatever the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    /// Its text starts with this. The product has none.
    pub kernel: &'static str,
    pub instruction: Instruction,
    /// With the stages that the self-check takes.
    pub load: Load,
    pub element: Element,
}

impl Load {
    /// Serves any strides, and so takes over where an asynchronous loader cannot read an operand.
    pub const FALLBACK: Self = Self::Staged(2);
}

impl Plan {
    /// The paths that it may take. `fma direct` is what remains if all others fail, so it names none.
    pub(crate) fn paths(&self, kernel: &'static str, element: Element) -> impl Iterator<Item = Path> + use<> {
        let own = match self.load {
            Load::Async(_) if self.instruction.is_ptx() => Some(Load::Async(3)),
            Load::Tma(_) if self.instruction.is_ptx() => Some(Load::Tma(3)),
            _ => None,
        };
        let (instruction, fallback) = (self.instruction, (self.load != Load::Direct).then_some(Load::FALLBACK));
        fallback.into_iter().chain(own).map(move |load| Path { kernel, instruction, load, element })
    }
}

impl Hardware {
    /// Every path of the products' plans that are made for this device.
    pub fn paths(&self) -> Vec<Path> {
        let mut paths = Vec::new();
        for &element in &self.elements {
            let on_planes = self.matrix_instruction(element).map(|it| it.0);
            let on_groups = self.fragment(Instruction::Wgmma, element).map(|_| Instruction::Wgmma);
            for instruction in [Some(Instruction::Fma), on_planes, on_groups].into_iter().flatten() {
                let rounds = instruction != Instruction::Wgmma || element != Element::F32;
                let loads = [
                    Some(Load::FALLBACK),
                    (instruction.is_ptx() && self.copy_async && rounds).then_some(Load::Async(3)),
                    (instruction.is_ptx() && self.tma).then_some(Load::Tma(3)),
                ];
                paths.extend(loads.into_iter().flatten().map(|load| Path { kernel: "", instruction, load, element }));
            }
        }
        paths
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} {} {}", self.kernel, self.instruction.name(), self.load.name(), self.element)
    }
}
