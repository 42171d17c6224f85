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
        let own = match (self.instruction, self.load) {
            (Instruction::Mma, Load::Async(_)) => Some(Load::Async(3)),
            (Instruction::Mma, Load::Tma(_)) => Some(Load::Tma(3)),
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
            paths.push(Path { kernel: "", instruction: Instruction::Fma, load: Load::FALLBACK, element });
            let Some((instruction, _)) = self.matrix_instruction(element) else { continue };
            let is_mma = instruction == Instruction::Mma;
            let loads = [
                (Load::FALLBACK, true),
                (Load::Async(3), is_mma && self.copy_async),
                (Load::Tma(3), is_mma && self.tma),
            ];
            paths.extend(loads.into_iter().filter(|it| it.1).map(|(load, _)| Path {
                kernel: "",
                instruction,
                load,
                element,
            }));
        }
        paths
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} {} {}", self.kernel, self.instruction.name(), self.load.name(), self.element)
    }
}
